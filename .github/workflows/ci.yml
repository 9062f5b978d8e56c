name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      image: python:3.11-bookworm  # .ci/run installs Debian's packages
      # Tests kill process trees, whose orphans need reaping, and ThreadSanitizer needs `setarch -R`.
      options: --init --security-opt seccomp=unconfined
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run

  wheels:
    if: github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - run: pipx run cibuildwheel --output-dir dist dist/*.tar.gz
      - uses: actions/upload-artifact@v5
        with:
          name: dist
          path: dist

#!/usr/bin/env bash
# Builds and tests p2pavg with every dependency at the lower bound in pyproject.toml. Arguments go to pytest.
# $PYTHON picks the interpreter. If it has that release of torch already, torch isn't downloaded.
set -euo pipefail
[[ ${1:-} != --help ]] || exec sed -n '2,3s/^# //p' "$0"
cd "$(dirname "$0")/../.."

venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
"${PYTHON:-python3}" -m venv --system-site-packages "$venv"
export PATH="$venv/bin:$PATH" P2PAVG_DOWNLOADS=$venv/downloads

python - >"$venv/floors.txt" <<'END'
import tomllib

with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
print("cmake" + settings["tool"]["scikit-build"]["cmake"]["version"].replace(">=", "=="))
for requirement in settings["build-system"]["requires"] + settings["project"]["dependencies"]:
    print(requirement.replace(">=", "=="))
END
grep -E '^(filelock|hypothesis|ninja|noiseprotocol|playwright|PyNaCl|pytest.*|pytorch_optimizer|schedulefree)==' requirements-dev.txt >>"$venv/floors.txt"

pip install --quiet --requirement "$venv/floors.txt"
pip install --quiet --no-build-isolation --no-deps .

# Away from the sources, so that the tests import what was just built.
mkdir "$venv/work"
cp -r docs native scripts tests pyproject.toml README.md CHANGELOG.md "$venv/work"
cd "$venv/work"
pytest "$@"

"""Builds and runs C++ checks under the compiler's sanitizers."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++17", "-ffp-contract=off", "-fno-sanitize-recover=all", "-pthread"]


def compile_(*arguments, sanitize="thread"):
    command = [*COMPILER, f"-fsanitize={sanitize}", f"-I{NATIVE}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def run(program, *arguments, timeout=300):
    # Older sanitizers can't cope with the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    can_fix = (
        shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True, check=False).returncode == 0
    )
    command = [*(fixed if can_fix else []), program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)


def check_flow(folder, scenario, first_seed, seeds, *options):
    """`fuzz` feeds the flow spoiled frames, and `pumps` runs it on threads through resets."""
    sanitize = {"fuzz": "address,undefined", "pumps": "thread"}[scenario]
    compile_(
        "-g1", f"-DSCENARIO={scenario}", *options, HERE / "flow_check.cpp", "-o", folder / scenario, sanitize=sanitize
    )
    result = run(folder / scenario, str(first_seed), str(seeds), timeout=max(300, seeds / 10))
    assert (result.returncode, result.stdout) == (0, "ok\n"), result.stdout + result.stderr[-4000:]

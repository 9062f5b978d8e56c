import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import p2pavg
from p2pavg import _native
from p2pavg.allreduce.tensors.backends import CUDA_LIBRARY

NATIVE = Path(__file__).parents[2] / "native"
TOOLS = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
CMAKE = shutil.which("cmake", path=TOOLS)


@pytest.mark.parametrize("nvcc", ["false", "/no/such/nvcc"])
@pytest.mark.parametrize("required", [False, True])
def test_a_failing_nvcc_fails_only_a_build_that_requires_it(tmp_path, nvcc, required):
    output = tmp_path / "library.so"
    output.write_text("from an earlier build")
    settings = {"NVCC": nvcc, "CXX": "c++", "SOURCE_DIR": NATIVE, "OUTPUT": output, "REQUIRED": int(required)}
    command = [CMAKE, *(f"-D{name}={value}" for name, value in settings.items()), "-P", NATIVE / "build_cuda.cmake"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode != 0, output.exists()) == (required, False)
    assert "nvcc failed" in result.stderr


@pytest.mark.parametrize(
    ("content", "problem"),
    [(None, "set P2PAVG_DOWNLOADS to a copy of that folder"), (b"something else", "does not match expected")],
    ids=["missing", "replaced"],
)
def test_a_build_stops_without_the_pinned_source_of_libaegis(tmp_path, content, problem):
    [version] = re.findall(r"pyaegis==(\S+)", (NATIVE / "requirements.txt").read_text())
    if content:
        (tmp_path / f"pyaegis-{version}.tar.gz").write_bytes(content)
    lines = ["cmake_minimum_required(VERSION 3.24)", "project(check NONE)", f'include("{NATIVE}/libaegis.cmake")']
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    command = [CMAKE, "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja", "-DPython_EXECUTABLE=false"]
    variables = os.environ | {"P2PAVG_DOWNLOADS": str(tmp_path), "PATH": TOOLS}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode != 0
    assert problem in " ".join((result.stdout + result.stderr).split())


def test_the_cuda_library_loads_and_reports_a_missing_device():
    if os.environ.get("P2PAVG_CUDA") != "ON" and not CUDA_LIBRARY.exists():
        pytest.skip("built without nvcc")
    with pytest.raises(RuntimeError, match=r"CUDA failed to select the device: \w"):
        _native.cuda_pipeline(str(CUDA_LIBRARY), 1000 + torch.cuda.device_count())


def test_the_native_module_needs_no_torch():
    program = "import sys, p2pavg, p2pavg._native; p2pavg.Float16Compression(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "False\n"


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match="no kernel named 'neon'"):
        _native.CpuEngine("neon")


def test_sources_that_are_not_built_say_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "p2pavg._native", None)
    for name in ("p2pavg.compression", "p2pavg.compression.choosers", "p2pavg.compression.codecs"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match="where its native module isn't built"):
        p2pavg.__getattr__("NoCompression")

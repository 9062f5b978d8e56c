"""The sdist is complete, and the wheel that is built from it works outside the checkout. So does the seed's."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import Distribution
from pathlib import Path

import pytest

import p2pavg

ROOT = Path(__file__).parents[1]
NATIVE_MODULE = "_native" + EXTENSION_SUFFIXES[0]
SEED_PACKAGES = ["net", "status", "dht", "matchmaking", "state", "run", "diagnose", "seed"]
JUNK = {"swarm.key", "p2pavg/stale.so", "p2pavg/__pycache__/stale.pyc"}
# The cheapest build that still compiles and links every source.
CHEAP_BUILD = {
    "P2PAVG_CUDA": "OFF",
    "CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DCMAKE_C_FLAGS_RELEASE=-O0 "
    "-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0",
    "CMAKE_BUILD_PARALLEL_LEVEL": "1",
    "P2PAVG_DOWNLOADS": os.environ.get("P2PAVG_DOWNLOADS", str(Path(sys.prefix) / "downloads")),  # from scripts/setup
    "PIP_NO_INDEX": "1",
    "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
}


def python(*arguments, cwd, **variables):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(path) for path in paths if "__pycache__" not in path.parts}


def build_sdist(folder):
    """From a copy of the checkout in which somebody has left a key and a stale build."""
    clone = folder / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "dist", "venv", "__pycache__"))
    for junk in JUNK:
        (clone / junk).parent.mkdir(exist_ok=True)
        (clone / junk).touch()
    python("-m", "build", "--sdist", "--no-isolation", "--outdir", folder, clone, cwd=folder, **CHEAP_BUILD)
    shutil.rmtree(clone)
    [sdist] = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {f"native/{name}" for name in files(ROOT / "native")} <= names
    assert not JUNK & names
    return sdist


def install(package, target):
    """pip builds a wheel, and installs that."""
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
    python(
        "-m", "pip", "--isolated", "install", *offline, "--target", target, package, cwd=target.parent, **CHEAP_BUILD
    )


def search_path(target):
    """-S keeps the editable installation's import hook out, and this PYTHONPATH brings the dependencies back."""
    return os.pathsep.join([str(target), *site.getsitepackages()])


def check_installation(target):
    sources = {name for name in files(ROOT / "p2pavg") if not name.endswith(".so")}
    assert files(target / "p2pavg") == sources | {NATIVE_MODULE}
    [distribution] = Distribution.discover(path=[str(target)])
    assert distribution.version == p2pavg.__version__
    assert distribution.metadata["Description"].startswith("# p2pavg")
    assert "Frank Denis" in distribution.read_text("licenses/libaegis/LICENSE")

    path = search_path(target)
    version = python("-S", "bin/p2pavg", "--version", cwd=target, PYTHONPATH=path)
    assert version == f"p2pavg {p2pavg.__version__}\n"
    program = shutil.copy(ROOT / "tests/installed_program.py", target.parent)
    modules = [Path(line) for line in python("-S", program, cwd=target.parent, PYTHONPATH=path).splitlines()]
    assert target / "p2pavg" / NATIVE_MODULE in modules
    assert [module for module in modules if not module.is_relative_to(target)] == []


@pytest.mark.timeout(900)
def test_the_sdist_makes_a_wheel_that_installs_and_averages(tmp_path):
    install(build_sdist(tmp_path), tmp_path / "installed")
    check_installation(tmp_path / "installed")


def test_the_seeds_package_is_the_whole_one_less_torch_and_needs_no_compiler(tmp_path):
    whole, seed = (
        tomllib.loads((at / "pyproject.toml").read_text())["project"] for at in (ROOT, ROOT / "scripts/seed")
    )
    assert seed["dependencies"] == [
        each for each in whole["dependencies"] if not each.startswith(("numpy", "safetensors", "torch"))
    ]
    assert [seed[key] == whole[key] for key in ("name", "requires-python", "scripts")] == [True] * 3
    install(ROOT / "scripts/seed", target := tmp_path / "seed")
    assert files(target / "p2pavg") == {name for name in files(ROOT / "p2pavg") if not name.endswith(".so")}

    # Where torch and NumPy are installed, importing one would succeed. So this looks at what was imported.
    found = [path.relative_to(target) for name in SEED_PACKAGES for path in (target / "p2pavg" / name).rglob("*.py")]
    names = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in found]
    assert {f"p2pavg.{name}" for name in SEED_PACKAGES} <= set(names)
    program = f"import sys, p2pavg.cli.dht, p2pavg.cli.diagnose, {', '.join(names)}; print(*sys.modules)"
    modules = python("-S", "-c", program, cwd=tmp_path, PYTHONPATH=search_path(target)).split()
    assert not {"p2pavg._native", "numpy", "safetensors", "torch"} & set(modules)

"""The GPU's pipeline and block kernel on host threads, under ThreadSanitizer; and proof that these checks can fail."""

import pytest
from filelock import FileLock

from tests.native.sanitizers import HERE, NATIVE, compile_, run

PIPELINE = NATIVE / "device/pipeline.cpp"
OTHER_SOURCES = [
    HERE / "pipeline_check.cpp",
    *(NATIVE / f"{name}.cpp" for name in ("binding", "engine", "layout", "device/host_device", "kernels/portable")),
]

# The code to break, what it becomes if its name is in the environment, and the scenario that must notice.
FAULTS = {
    "KERNEL_IGNORES_UPLOAD": ("p_.compute_->wait(*slot.uploaded);", ";", "order"),
    "DOWNLOAD_IGNORES_KERNEL": ("p_.download_->wait(*slot.computed);", ";", "order"),
    "HOST_IGNORES_DOWNLOAD": ("slot.downloaded->synchronize();", ";", "order"),
    "KERNEL_IGNORES_CALLER": ("compute_->wait(*marked_);", ";", "order"),
    "BATCHES_TAKE_TURNS": (
        "if (submitted_ - collected_ == kSlots) collect();",
        "if (submitted_) collect();",
        "overlap",
    ),
    "UPLOAD_SHARES_A_STREAM": ("p_.upload_->upload(device,", "p_.compute_->upload(device,", "overlap"),
}

pytestmark = pytest.mark.timeout(600)


def pipeline_with_faults():
    source = PIPELINE.read_text()
    for name, (right, wrong, _) in FAULTS.items():
        [line] = [line for line in source.splitlines() if right in line]
        source = source.replace(line, f'if (getenv("{name}")) {{ {line.replace(right, wrong)} }} else {{ {line} }}')
    return f'#line 1 "{PIPELINE}"\n{source}'


@pytest.fixture(scope="module")
def check(tmp_path_factory, worker_id):
    """Compiled once, however many workers there are. With no fault on, it runs the pipeline's own lines."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "pipeline"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "check").exists():
            unity = folder / "check.cpp"
            unity.write_text("".join(f'#include "{source}"\n' for source in OTHER_SOURCES) + pipeline_with_faults())
            compile_("-g1", unity, "-o", folder / "check")
    return folder / "check"


@pytest.mark.parametrize("scenario", ["order", "overlap", "callers", "failure", "team"])
def test_the_pipeline_is_right_and_free_of_races(check, scenario):
    result = run(check, scenario)
    assert (result.returncode, result.stdout) == (0, "ok\n"), result.stderr


@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_wait_or_a_lost_overlap_is_noticed(check, fault, monkeypatch):
    monkeypatch.setenv(fault, "1")
    assert run(check, FAULTS[fault][2], "100").stdout == "wrong\n"

"""Programs that store something and resume from it. They use only the public API, so any release can run them.

scripts/write_fixtures.py has a release run one. What that stored goes to tests/fixtures/RELEASE/NAME/, and what it
computed when it resumed from those files goes to `resumed.json` beside them. Today's code must compute the same, so a
program never changes once it has a fixture.
"""

import json
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
RESUMED = "resumed.json"


def fixtures(name):
    """For each release that wrote it, the folder and what that release made of it."""
    found = sorted(FIXTURES.glob(f"*/{name}/{RESUMED}"))
    assert found, f"no release has written {name}"
    return [(each.parent, json.loads(each.read_text())) for each in found]


def where(optimizer):
    samples = optimizer.tracker.local_progress.samples_accumulated
    return {"epoch": optimizer.local_epoch, "step": optimizer.global_step, "samples in the epoch": samples}


def values_of(model):
    """A collective, if it is sharded."""
    whole = {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in model.items()}
    return {name: each.flatten().tolist() for name, each in whole.items()}

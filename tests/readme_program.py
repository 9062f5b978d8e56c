"""The README's last step, on a tiny model: its command pulls a run's adapter from a seed, and its program loads that.

It has a process of its own, since importing Transformers is slow and changes the interpreter's state.
"""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import p2pavg
from p2pavg import cli
from tests.examples.frameworks_program import is_alike, make_tiny_model, run_example
from tests.seed.loopback import keeping_seed


def main(folder, code, *pull):
    make_tiny_model(Path(folder))
    options = [f"--model={folder}", "--data=text", "--output-dir=out", "--context=8", "--use-cpu", "--max-steps=2"]
    with (
        contextlib.chdir(folder),
        keeping_seed(Path("seed")) as os.environ["P2PAVG_INITIAL_PEERS"],
        mock.patch.dict(p2pavg.DiLoCoOptimizer.__init__.__kwdefaults__, matchmaking_time=0),
    ):
        trained = run_example("lora.py", *options)["model"]
        assert cli.main(pull) == 0
        exec(code.replace("distilbert/distilgpt2", folder), readme := {})
    assert any(each.any() for name, each in trained.named_parameters() if "lora_B" in name)
    assert is_alike(readme["model"], trained)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The examples that need a framework, each as a lone peer on a tiny model. tests/integrations/matrix.py runs it."""

import contextlib
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers

import p2pavg
from p2pavg import cli
from tests.seed.loopback import keeping_seed

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
WORDS = "the quick brown fox jumps over a lazy dog".split()  # noqa: SIM905


def make_tiny_model(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    (folder / "text").write_text(" ".join(WORDS * 40))


def run_example(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *arguments]):
        return runpy.run_path(str(EXAMPLES / name))


def pull(run_id, folder):
    assert cli.main(["pull", "--run-id", run_id, f"{folder}/"]) == 0


def is_alike(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def check_transformers(folder):
    make_tiny_model(folder)
    options = [f"--model={folder}", f"--data={folder}/text", f"--output-dir={folder}/out", "--context=8", "--use-cpu"]
    options += ["--inner-steps=3", "--max-steps=14", "--learning-rate=0.02", "--logging-steps=7", "--disable-tqdm=true"]
    load = transformers.AutoModelForCausalLM.from_pretrained
    cases = [
        ("causal_lm.py", "model.safetensors", load),
        ("lora.py", "adapter_model.safetensors", lambda path: peft.PeftModel.from_pretrained(load(folder), path)),
    ]
    for name, saved, load_pulled in cases:
        example = run_example(name, *options, f"--run-id={name}")
        before, after = (each["loss"] for each in example["trainer"].state.log_history[:2])
        assert after < before
        assert example["diloco"].optimizer.local_epoch == 5
        assert not example["diloco"].optimizer.dht.is_alive()
        joint = (folder / "out" / saved).read_bytes()
        with pytest.raises(p2pavg.MatchmakingException, match=f"finished, at step 14.* `p2pavg pull --run-id {name} "):
            run_example(name, *options, f"--run-id={name}")
        assert (folder / "out" / saved).read_bytes() == joint
        pull(name, pulled := folder / f"pulled {name}")
        assert is_alike(load_pulled(pulled), example["model"])
        with pytest.raises(SystemExit, match="2"):  # too little text
            run_example(name, *options, "--context=1000")


def check_lightning(folder):
    with contextlib.chdir(folder):
        example = run_example("lightning_sine.py")
        with pytest.raises(p2pavg.MatchmakingException, match="has finished, at step 150"):
            run_example("lightning_sine.py")
    x = torch.linspace(-3, 3, 9).unsqueeze(1)
    assert (example["model"].net(x) - x.sin()).square().mean() < x.sin().var() / 5
    assert example["diloco"].optimizer.local_epoch == 15


def main(framework, folder):
    torch.manual_seed(0)
    with (
        keeping_seed(Path(folder, "seed")) as os.environ["P2PAVG_INITIAL_PEERS"],
        mock.patch.dict(p2pavg.DiLoCoOptimizer.__init__.__kwdefaults__, matchmaking_time=0),
    ):
        {"transformers": check_transformers, "lightning": check_lightning}[framework](Path(folder))

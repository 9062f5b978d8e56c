"""Run by torchrun: the causal language model example, unbroken and then with a stop and a resume."""

import logging
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch.distributed as dist
import transformers

WORDS = "the quick brown fox jumps over a lazy dog".split()  # noqa: SIM905


def make_tiny_model(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    (folder / "text").write_text(" ".join(WORDS * 40))


def main(folder):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        make_tiny_model(folder)
    dist.barrier()
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "examples" / "causal_lm.py"))
    options = [f"--model={folder}", f"--data={folder}/text", "--epochs=4", "--inner-steps=3", "--context=8"]
    arguments = example["parse_arguments"]([*options, "--lr=0.01", "--matchmaking-time=0"])
    unbroken = example["train"](arguments)

    arguments.checkpoint = folder / "checkpoint.pt"
    step = example["DiLoCoOptimizer"].step

    def interrupted(optimizer):
        if optimizer.local_epoch == 2:
            raise KeyboardInterrupt
        step(optimizer)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(example["DiLoCoOptimizer"], "step", interrupted)
        example["train"](arguments)
    dist.barrier()
    sys.stdout.write(f"digests {unbroken} {example['train'](arguments)}\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

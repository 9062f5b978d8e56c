"""Fine-tunes distilgpt2 on Python's documentation as the README's trial does, with real peers on loopback."""

import contextlib
import tempfile
import warnings
from pathlib import Path

import torch

from p2pavg import DHT
from p2pavg.cli.demo.data import load_corpus
from scripts.benchmarks.quality.batched import PAPER
from scripts.rig.processes import open_seed, run_on_each

MODEL = "distilbert/distilgpt2"
PEERS, STEPS, INNER_STEPS, BATCH, CONTEXT = 2, 60, 5, 8, 32
RATES = {"lora": 5e-4, "whole": 5e-5}  # the README's, and Transformers' default


def _train(task: str, batch: int, **diloco: object) -> float:
    """In a process of its own. With no `diloco` it is one machine."""
    import transformers
    from peft import LoraConfig, get_peft_model

    from p2pavg.integrations.transformers import DiLoCoCallback

    def windows(text: bytes) -> list[dict[str, torch.Tensor]]:
        tokens = torch.tensor(tokenizer(text.decode(errors="ignore"), verbose=False).input_ids)
        return [{"input_ids": each, "labels": each} for each in tokens.unfold(0, CONTEXT, CONTEXT)]

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "fan_in_fan_out")
    torch.manual_seed(0)
    tokenizer, corpus = transformers.AutoTokenizer.from_pretrained(MODEL), load_corpus(None)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if task == "lora" else model
    callbacks = [DiLoCoCallback(run_id=task, num_inner_steps=INNER_STEPS, **diloco)] if diloco else []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": STEPS, "learning_rate": RATES[task], "per_device_train_batch_size": batch}
        settings |= {"save_strategy": "no"}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=windows(corpus.train), callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return trainer.evaluate(windows(corpus.held_out))["eval_loss"]


def _on_peers(task: str, outer_optimizer: object) -> float:
    with contextlib.ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "seed.log")
        seed = stack.enter_context(open_seed(log, "--host-maddrs", "127.0.0.1:0"))
        options = {"dht": lambda: DHT(seed.address), "expected_peers": PEERS, "matchmaking_time": 1}
        return max(
            run_on_each([None] * PEERS, lambda _: _train(task, BATCH, outer_optimizer=outer_optimizer, **options))
        )


def measure(task: str) -> dict[str, float]:
    """The mean of the peers' gradients is that of one larger batch."""
    alone, every_step = run_on_each([None] * 2, lambda rank: _train(task, BATCH * (PEERS if rank else 1)))
    return {"alone": alone, "every step": every_step, "paper": _on_peers(task, PAPER), "default": _on_peers(task, None)}

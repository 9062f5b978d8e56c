"""TRL's trainers under the Transformers callback, as peers on loopback. They and a reader must hold one model."""

import contextlib
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

import p2pavg
from tests.optim.models import differences, load_snapshot
from tests.seed.loopback import keeping_seed

WORDS = ["<pad>", "<eos>", *"abcdefghijkl"]
LATE, LAST = 9, 62
WAIT_SECONDS = 600
STYLES = {"blocking": {}, "streaming": {"num_fragments": 2, "overlap_steps": 2}}
OFFLINE = dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_DATASETS_DISABLE_PROGRESS_BARS"], "1")


class Case(NamedTuple):
    trainer: str
    weights: str
    style: str
    cast: str

    def __str__(self):
        return ", ".join(self)


def every_case():
    axes = ("SFTTrainer", "DPOTrainer"), ("all", "LoRA"), STYLES, ("together", "joiner")
    return itertools.starmap(Case, itertools.product(*axes))


def _examples(seed, count):
    """After any prompt, words of the first half are wanted, and those of the second aren't."""
    rng, wanted, unwanted = random.Random(seed), WORDS[2:8], WORDS[8:]
    kinds = {"prompt": wanted + unwanted, "chosen": wanted, "rejected": unwanted}
    return [{key: "".join(f" {each}" for each in rng.choices(kinds[key], k=4)) for key in kinds} for _ in range(count)]


def _save_base(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token=WORDS[0], eos_token=WORDS[1]).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(WORDS), initializer_range=0.1, tie_word_embeddings=True, **sizes, **ids)
    LlamaForCausalLM(config).save_pretrained(folder)


def _make_trainer(case, folder, index, callbacks):
    import datasets
    import peft
    import transformers
    import trl

    examples = _examples(index, 200)
    if case.trainer == "SFTTrainer":
        examples = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in examples]
    arguments = getattr(trl, case.trainer.replace("Trainer", "Config"))(
        str(folder / str(index)),
        use_cpu=True,
        bf16=False,
        max_steps=LAST,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    torch.manual_seed(index)  # for an adapter's first weights
    trainer = getattr(trl, case.trainer)(
        str(folder / "base"),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(examples),
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear") if case.weights == "LoRA" else None,
        callbacks=callbacks,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@torch.no_grad()
def _evaluate(model):
    """Its logits after held-out prompts, and the chance of an unwanted word there."""
    prompts = [[WORDS.index(word) for word in each["prompt"].split()] for each in _examples(99, 32)]
    logits = model.eval()(torch.tensor(prompts)).logits
    return logits, float(logits[:, -1].softmax(-1)[:, 8:].sum(-1).mean())


def _wait_for(condition, what):
    deadline = time.monotonic() + WAIT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.05)


def _train(case, folder, index, seed):
    import transformers

    from p2pavg.integrations.transformers import DiLoCoCallback

    class Gate(transformers.TrainerCallback):
        """Steps take so little that a run would end before a joiner has come."""

        def on_step_begin(self, args, state, control, **_):
            if index == 2:
                (folder / "joined").touch()
            elif state.global_step == LATE and case.cast == "joiner":
                (folder / "held").touch()
                _wait_for((folder / "joined").exists, "the joiner")

        def on_step_end(self, *_, **__):
            (folder / f"stepped-{index}").touch()
            if index < 2 and (folder / "joined").exists():
                _wait_for((folder / "stepped-2").exists, "the joiner's first step")

    options = {"num_inner_steps": 4, "expected_peers": 2, "matchmaking_time": 0.5, **STYLES[case.style]}
    callback = DiLoCoCallback(dht=lambda: p2pavg.DHT(seed), run_id="run", **options)
    trainer = _make_trainer(case, folder, index, [callback, Gate])
    trainer.train()
    ended = trainer.state.global_step, callback.optimizer.last_round.num_peers
    torch.save((ended, trainer.model.state_dict(), _evaluate(trainer.model)[0]), folder / f"{index}.pt")


def _read(case, folder, count, seed):
    model = _make_trainer(case, folder, count, []).model
    before = _evaluate(model)[1]
    initial = {name: each.clone() for name, each in model.state_dict().items()}
    with p2pavg.DHT(seed) as dht:
        load_snapshot(model, p2pavg.fetch_model(dht, "run"))
    outputs, after = _evaluate(model)
    for index in range(count):
        ended, state, theirs = torch.load(folder / f"{index}.pt", weights_only=True)
        assert ended == (LAST, count), f"peer {index} ended at step {ended[0]}, in a round of {ended[1]}"
        assert not (odd := differences(model.state_dict(), state)), f"peer {index} and a reader differ in {odd}"
        assert torch.equal(theirs, outputs), f"peer {index} and a reader have different outputs"
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    assert not (still := set(trained) - set(differences(model.state_dict(), initial))), f"{still} never changed"
    assert after < 0.5 * before, f"the chance of an unwanted word went from {before:.3f} to {after:.3f}"


def check(case):
    """Each part is a fork that has the imports already."""
    os.environ.update(OFFLINE, OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"])
    processes = []

    def start(function, *arguments):
        processes.append(context.Process(target=function, args=arguments))
        processes[-1].start()

    def wait(condition=lambda: not any(each.is_alive() for each in processes)):
        _wait_for(lambda: condition() or any(each.exitcode for each in processes), "the peers")
        assert not any(each.exitcode for each in processes), "a process failed, as it has printed"

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        seed = stack.enter_context(keeping_seed(folder / "seed"))
        stack.callback(lambda: [(each.kill(), each.join()) for each in processes])
        start(_save_base, folder / "base")
        wait()
        for index in range(count := 3 if case.cast == "joiner" else 2):
            if index == 2:
                wait((folder / "held").exists)
            start(_train, case, folder, index, seed)
        wait()
        start(_read, case, folder, count, seed)
        wait()
    return "same"

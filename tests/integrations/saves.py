"""The run's state in the Trainer's checkpoints: moved, damaged, broken off, and saved on a signal.

Each trainer is a lone peer of 11 steps, with a fragment in flight at step 5. Every rank makes the same calls.
"""

import contextlib
import functools
import json
import logging
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import p2pavg
from p2pavg.integrations.transformers import DiLoCoCallback
from p2pavg.integrations.transformers_state import FILE, SHARDS
from p2pavg.optim.site.tensors import tensors_in
from tests.integrations import sharded
from tests.integrations.trainers import BATCH, Net
from tests.stored import values_of

OPTIONS = {"run_id": "run", "num_inner_steps": 4, "matchmaking_time": 0, "num_fragments": 2, "overlap_steps": 2}
DATA = [
    {"x": row, "labels": row.sum(), "index": index} for index, row in enumerate(torch.arange(192.0).view(-1, 4).sin())
]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def once(action, *arguments):
    """On the first rank, while the others wait."""
    wait = dist.barrier if dist.is_initialized() else lambda: None
    wait()
    if rank() == 0:
        action(*arguments)
    wait()


def train(output, resume=None, prepare=lambda _: None, **settings):
    """Return the model's values, the rows that it has had, and the samples that the run has counted."""
    torch.manual_seed(0)
    settings = {"max_steps": 11, "save_steps": 5, "per_device_train_batch_size": BATCH, **settings}
    arguments = transformers.TrainingArguments(output, use_cpu=True, disable_tqdm=True, learning_rate=0.02, **settings)
    with contextlib.nullcontext() if rank() else p2pavg.DHT([]) as dht:
        diloco = DiLoCoCallback(dht=dht, **OPTIONS)
        trainer = transformers.Trainer(net := Net(), arguments, train_dataset=DATA, callbacks=[diloco])
        trainer.remove_callback(transformers.PrinterCallback)
        prepare(trainer)
        trainer.train(resume)
    return values_of(net.state_dict()), net.seen, sum(diloco.optimizer.ledger.values())


@contextlib.contextmanager
def said():
    (handler := logging.Handler(logging.WARNING)).emit = lambda record: words.append(record.getMessage())
    with mock.patch.object(logging.getLogger("p2pavg"), "handlers", [handler]):
        yield (words := [])


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def remove(folder, pattern):
    for each in folder.glob(pattern):
        (shutil.rmtree if each.is_dir() else Path.unlink)(each)


def check_resumes(run, folder, unbroken, resume, step=5, **settings):
    with said() as words:
        values, seen, samples = run(folder / "elsewhere", resume, **settings)
    assert (values, seen, samples, words) == (unbroken[0], unbroken[1][step * BATCH :], unbroken[2], [])


def check_damage(run, folder, *, is_sharded):
    def copy(change):
        once(remove, folder, "copy")
        once(shutil.copytree, folder / "first" / "checkpoint-5", folder / "copy")
        once(change, folder / "copy")
        return str(folder / "copy")

    later = folder / "first" / "checkpoint-10"
    damages = [
        ("is missing", lambda it: remove(it, FILE)),
        ("can't be read", lambda it: truncate(it / FILE)),
        ("from another save", lambda it: shutil.copy(later / FILE, it)),
        ("a later p2pavg", lambda it: torch.save({"version": 99}, it / FILE)),
    ]
    damages += is_sharded * [
        ("missing, damaged", lambda it: remove(it, SHARDS)),
        ("missing, damaged", lambda it: truncate(it / SHARDS / "__0_0.distcp")),
        ("from another save", lambda it: shutil.copytree(later / SHARDS, it / SHARDS, dirs_exist_ok=True)),
    ]
    for words, change in damages:
        with pytest.raises((ValueError, p2pavg.AllreduceException) if rank() else ValueError, match=words):
            run(folder / "elsewhere", copy(change))

    stripped = copy(lambda it: [remove(it, each) for each in ("optimizer*", "p2pavg*")])
    assert len(run(folder / "elsewhere", stripped, save_strategy="no")[1]) == 6 * BATCH


def check_overwriting(run, folder):
    """A second start of the script saves over the first one's checkpoint."""

    def break_off(trainer):
        trainer._save_rng_state = mock.Mock(side_effect=KeyboardInterrupt)

    with pytest.raises(KeyboardInterrupt):
        run(folder / "first", prepare=break_off)
    with pytest.raises((ValueError, p2pavg.AllreduceException), match="from another save"):
        run(folder / "elsewhere", folder / "first" / "checkpoint-5")


def check_signal(run, folder, unbroken):
    """The Trainer saves in the first hook that it calls once the request has come, and before any user's callback."""
    for hook, step in [("on_step_begin", 5), ("on_optimizer_step", 6)]:

        def request(trainer, hook=hook):
            (manager,) = [it.jit_manager for it in trainer.callback_handler.callbacks if hasattr(it, "jit_manager")]

            def ask(self, args, state, control, **_):
                manager.is_checkpoint_requested = state.global_step == 5

            trainer.add_callback(type("Signal", (transformers.TrainerCallback,), {hook: ask}))

        run(folder / hook, prepare=request, enable_jit_checkpoint=True, save_strategy="no")
        values, seen, samples = run(folder / hook, True, save_strategy="no")
        assert (seen, samples) == (unbroken[1][step * BATCH :], unbroken[2])
        assert values == unbroken[0] or hook == "on_step_begin"  # whose random state is from after the dropout


def check(folder, **layout):
    run = functools.partial(train, **layout)
    unbroken, checkpoint = run(folder / "first"), folder / "first" / "checkpoint-5"
    once(shutil.copytree, checkpoint, folder / "elsewhere" / "checkpoint-5")
    check_resumes(run, folder, unbroken, True, save_total_limit=1, restore_callback_states_from_checkpoint=True)
    once(lambda: None)
    assert [each.name for each in (folder / "elsewhere").iterdir()] == ["checkpoint-11"]
    if not layout:
        groups = torch.load(checkpoint / "optimizer.pt", weights_only=True)["param_groups"]
        assert not list(tensors_in(groups))
    check_damage(run, folder, is_sharded=bool(layout))
    check_signal(run, folder, unbroken)
    check_overwriting(run, folder)
    if "fsdp_config" not in layout:
        run(folder / "first", save_only_model=True)
        with said() as words:
            run(folder / "elsewhere", str(checkpoint), save_strategy="no")
        assert [("is left from another save" in each) for each in words] == [True] * (rank() == 0)


def check_ranks(folder, layout):
    check(folder, **layout)
    with pytest.raises(ValueError, match="ranks 0 and 1 have resumed different checkpoints, of steps 5 and 10"):
        train(folder / "elsewhere", str(folder / "first" / f"checkpoint-{5 + 5 * rank()}"))


def check_nodes(folder):
    """Each rank is a node with a disk of its own."""
    own = folder / f"node {rank()}"
    with mock.patch.object(transformers.TrainingArguments, "local_process_index", 0):
        unbroken = train(own, save_on_each_node=True)
        assert (own / "checkpoint-5" / FILE).exists() == (rank() == 0)
        assert json.loads((own / "checkpoint-5" / "trainer_state.json").read_text())["global_step"] == 5
        check_resumes(train, own, unbroken, str(own / "checkpoint-5"), save_on_each_node=True)


def main(_, folder, kind):
    if kind == "ddp":
        sharded.on_ranks(2, lambda: (check_ranks(Path(folder), {}), check_nodes(Path(folder))))
    else:
        sharded.on_ranks(2, lambda: check(Path(folder, "full"), **sharded.FULL))
        sharded.on_ranks(2, lambda: check(Path(folder, "sharded"), **sharded.SHARDED))

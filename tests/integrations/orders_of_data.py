"""The batches that each framework takes, on a lone peer whose slot is given. `matrix.py` calls this."""

import contextlib
import functools
import itertools
import logging
import multiprocessing
import os
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import DataLoader, IterableDataset

import p2pavg
from tests.integrations.loaders import BATCH, COUNT, LOADERS, Stream

RANKS = int(os.environ.get("WORLD_SIZE", "1"))
PER_PASS = COUNT // BATCH // RANKS
_runs = itertools.count()


@contextlib.contextmanager
def callbacks(kind, slot, model, joins_at):
    """None at all without a slot. An earlier peer has taken `joins_at` steps with that model."""
    options = {"run_id": "run", "num_inner_steps": 1000, "matchmaking_time": 0}
    with contextlib.ExitStack() as stack:
        dht = stack.enter_context(p2pavg.DHT([]))
        if joins_at:
            inner, own = torch.optim.SGD(model.parameters()), stack.enter_context(p2pavg.DHT(dht.get_visible_maddrs()))
            earlier = p2pavg.DiLoCoOptimizer(dht=own, model=model, inner_optimizer=inner, batch_size=BATCH, **options)
            stack.enter_context(earlier)
            for _ in range(joins_at):
                earlier.step()
            earlier.finish()
        stack.enter_context(mock.patch.object(p2pavg.DiLoCoOptimizer, "slot", slot))
        yield [] if slot is None else [kind(dht=dht, **options)]


def of_all_ranks(batches):
    if RANKS == 1:
        return batches
    torch.distributed.all_gather_object(gathered := [None] * RANKS, batches)
    return [sum(each, ()) for each in zip(*gathered, strict=True)]


def with_transformers(folder, make, slot, steps, checkpoint=None, *, joins_at=0):
    import transformers

    from p2pavg.integrations.transformers import DiLoCoCallback

    data, settings = make()
    seen, output = [], folder / str(next(_runs))

    class Net(torch.nn.Linear):
        def forward(self, input_ids):
            seen.append(tuple(input_ids[:, 0].tolist()))
            return {"loss": super().forward(input_ids.float()).sum() * 0}

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = control.should_save = len(seen) == steps

    options = {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": BATCH, "max_steps": 4 * PER_PASS}
    with callbacks(DiLoCoCallback, slot, Net(1, 1), joins_at) as diloco:
        arguments = transformers.TrainingArguments(output, **options, **settings)
        trainer = transformers.Trainer(Net(1, 1), arguments, train_dataset=data, callbacks=[*diloco, Stop])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(checkpoint)
    return of_all_ranks(seen), str(output / f"checkpoint-{trainer.state.global_step}")


def with_lightning(folder, make, slot, steps, checkpoint=None, *, joins_at=0):
    from lightning import pytorch as pl

    from p2pavg.integrations.lightning import DiLoCoCallback

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    (make_loader, settings), seen, output = make(), [], folder / f"{next(_runs)}.ckpt"

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def train_dataloader(self):
            return make_loader()

        def training_step(self, batch):
            seen.append(tuple(batch.tolist()))
            return self.layer(batch[:, None].float()).sum() * 0

        def on_train_batch_end(self, *_):
            if len(seen) == steps:
                self.trainer.save_checkpoint(output)
                self.trainer.should_stop = True

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    pl.seed_everything(0, verbose=False)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    with callbacks(DiLoCoCallback, slot, Module(), joins_at) as diloco:
        trainer = pl.Trainer(accelerator="cpu", devices=RANKS, max_epochs=4, callbacks=diloco, **quiet, **settings)
        trainer.fit(Module(), ckpt_path=checkpoint)
    return of_all_ranks(seen), output


class Rows(IterableDataset):
    def __iter__(self):
        return ({"input_ids": [each]} for each in Stream())


def data_for_transformers():
    import datasets

    rows = [{"input_ids": [each]} for each in range(COUNT)]
    table, workers = datasets.Dataset.from_list(rows), {"dataloader_num_workers": 2}
    in_order, own_shards = (
        {"train_sampling_strategy": "sequential"},
        {"accelerator_config": {"dispatch_batches": False}},
    )
    return {
        "in order": lambda: (rows, in_order),
        "shuffled": lambda: (table, {}),
        "stream": lambda: (Rows(), {}),
        "datasets": lambda: (table.to_iterable_dataset(4).shuffle(seed=0, buffer_size=10), {}),
        "by length": lambda: (rows, {"train_sampling_strategy": "group_by_length"}),
        "in order, workers": lambda: (rows, in_order | workers),
        "stream, workers": lambda: (Rows(), workers | {"dataloader_persistent_workers": True}),
        "datasets in order": lambda: (table.to_iterable_dataset(), {}),
        "datasets, workers": lambda: (table.to_iterable_dataset(4), workers | own_shards),
    }


def data_for_lightning():
    loaders = LOADERS | {
        "shuffled, workers": lambda: DataLoader(range(COUNT), BATCH, shuffle=True, num_workers=2),
        "stream, workers": lambda: DataLoader(Stream(), BATCH, num_workers=2, persistent_workers=True),
    }
    if RANKS > 1:  # those that Lightning shares out
        loaders = {name: loaders[name] for name in ("in order", "shuffled", "shuffled, workers")}
    cases = {name: lambda make=make: (make, {}) for name, make in loaders.items()}
    return cases | {"reloaded": lambda: (LOADERS["own generator"], {"reload_dataloaders_every_n_epochs": 1})}


def check(train):
    def is_whole(batches):
        return sorted(itertools.chain(*batches)) == list(range(COUNT))

    def are_apart(one, other):
        return all(a != b for a, b in zip(one, other, strict=True))

    (plain, unadorned), (first, _), (second, saved) = (train(slot, PER_PASS + 6) for slot in (None, 0, 1))
    assert first == plain
    assert are_apart(first, second)
    assert is_whole(second[:PER_PASS])
    (same, _), (other, again) = train(1, PER_PASS, saved), train(0, 2, saved)
    other += train(2, PER_PASS - 2, again)[0]
    assert are_apart(same[:2] + same[-6:], other[:2] + other[-6:])
    assert all(is_whole(second[PER_PASS:] + each[:-6]) for each in (same, other))
    assert are_apart(*(train(slot, 4, unadorned)[0] for slot in (0, 1)))
    joined, saved = train(1, 5, joins_at=PER_PASS + 3)
    assert is_whole(joined + train(0, PER_PASS - 5, saved)[0])


def main(framework, folder, *only):
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    train, cases = {
        "transformers": (with_transformers, data_for_transformers),
        "lightning": (with_lightning, data_for_lightning),
    }[framework]
    for name, make in cases().items():
        if not only or name in only:
            try:
                check(functools.partial(train, Path(folder), make))
            except AssertionError as error:
                error.add_note(f"with the data {name!r}")
                raise


if __name__ == "__main__":
    import sys

    main(*sys.argv[1:])

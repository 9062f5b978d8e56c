"""What is stored besides checkpoints: a pulled model, a diagnosis, and settings that were pickled with a checkpoint."""

import contextlib
import copy
import enum
import json
import math
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import msgspec
import torch
from safetensors import safe_open

import p2pavg
from p2pavg import cli
from p2pavg.diagnose.model import from_json
from tests.stored import values_of
from tests.stored.loops import SGD, Loop, Model, OneFile


def run_command(*arguments):
    """In this process, whose logging and signal handlers it leaves alone."""
    with mock.patch("logging.basicConfig"), mock.patch("logging.Logger.setLevel"), mock.patch("signal.signal"):
        return cli.main([str(each) for each in arguments])


class PulledModel:
    """Only other programs read the file, so today's `p2pavg pull` has to write the same of the same run."""

    _loop = Loop(p2pavg.DiLoCoOptimizer, OneFile(), 10)

    def store(self, folder):
        self._loop.store(folder)
        return self._pull(folder, folder / "model.safetensors")

    def resume(self, folder):
        with tempfile.TemporaryDirectory() as other:
            return self._pull(folder, Path(other, "model.safetensors"))

    def _pull(self, folder, file):
        with self._loop.open(7) as (model, optimizer):
            self._loop.storage.load(model, optimizer, folder)
            optimizer.load_state_from_peers()
            address = optimizer.dht.get_visible_maddrs()[0]
            assert run_command("pull", file, "--run-id", "run", "--initial-peers", address) == 0
        return self.read(file)

    def read(self, file):
        with safe_open(file, "pt") as opened:
            tensors = {name: opened.get_tensor(name) for name in opened.offset_keys()}
            layout = {name: f"{each.dtype}{list(each.shape)}" for name, each in tensors.items()}
            return {"metadata": opened.metadata(), "layout": layout, "model": values_of(tensors)}


class Settings:
    """Lightning's `save_hyperparameters`, or a trainer that saves its config, pickles their modules' paths."""

    def store(self, folder):
        names = ["No", "Float16", "BFloat16", "ScaledFloat16"]
        codecs = [getattr(p2pavg, f"{name}Compression")() for name in names]
        names = ["Uniform8Bit", "Quantile8Bit", "Blockwise", "Blockwise4Bit"]
        codecs += [getattr(p2pavg, f"{name}Quantization")() for name in names]
        by_name = p2pavg.PerTensorCompression({"weight": codecs[1], "rare": codecs[4]})
        choosers = [p2pavg.SizeAdaptiveCompression(8, *codecs[:2]), p2pavg.PerTensorCompression(codecs[2:4]), by_name]
        saved = {"compressions": codecs + choosers, "strategies": list(p2pavg.AllReduceStrategy)}
        torch.save(saved, folder / "settings.pt")
        return self._use(saved)

    def resume(self, folder):
        return self._use(torch.load(folder / "settings.pt", weights_only=False))

    def _use(self, saved):
        tensors = [(0, "weight", 12), (1, "rare", 4)]
        chosen = [[type(each.choose(*tensor)).__name__ for tensor in tensors] for each in saved["compressions"]]
        return {"codecs": chosen, "strategies": [p2pavg.AllReduceStrategy(each).name for each in saved["strategies"]]}


class SavedDiagnosis:
    """From `diagnose --http`, of a run with a NaN, a trainer that has left, and an initial peer that is down.

    No swarm shows every finding and reason, so all the words that the release has for each key are noted beside it.
    """

    def store(self, folder):
        with contextlib.ExitStack() as stack:
            seed = stack.enter_context(p2pavg.DHT([], name="seed")).get_visible_maddrs()[0]
            (down := stack.enter_context(socket.socket())).bind(("127.0.0.1", 0))
            url = self._watch(stack, seed, f"/ip4/127.0.0.1/tcp/{down.getsockname()[1]}")
            self._train([self._start_trainer(stack, seed, name) for name in ("paris", "tokyo", "oslo")])
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}diagnosis.json") as answer:
                (folder / "diagnosis.json").write_bytes(answer.read())
        return self.resume(folder)

    def resume(self, folder):
        return {"words": dict(self._words(from_json((folder / "diagnosis.json").read_bytes()), "", set()))}

    def _watch(self, stack, *peers):
        options = ["--http", "0", "--interval", "0.5", "--initial-peers", *map(str, peers)]
        line = [sys.executable, "-P", "-m", "p2pavg", "diagnose", *options]
        watcher = stack.enter_context(subprocess.Popen(line, stderr=subprocess.PIPE, text=True))
        stack.callback(watcher.kill)
        return next(found[0] for each in watcher.stderr if (found := re.search(r"http://\S+/", each)))

    def _start_trainer(self, stack, seed, name):
        dht, model = stack.enter_context(p2pavg.DHT([seed], name=name)), Model(0)
        options = {"batch_size": 2, "num_inner_steps": 2, "inner_optimizer": SGD, "matchmaking_time": 0.5}
        return stack.enter_context(p2pavg.DiLoCoOptimizer(dht=dht, run_id="run", model=model, **options))

    def _train(self, trainers):
        def train(index, optimizer):
            for step in range(6 if index < 2 else 4):
                time.sleep(0.4)
                for each in optimizer.param_groups[0]["params"]:
                    each.grad = torch.full_like(each, math.nan if index == 1 and step else 1.0 + index)
                optimizer.step()
                optimizer.log_metrics({"loss": 4 / (1 + step), "odd": math.inf if index else 1})
            if index == 2:
                optimizer.dht.shutdown()

        with ThreadPoolExecutor(len(trainers)) as pool:
            list(pool.map(train, range(len(trainers)), trainers))
        time.sleep(1.5)

    def _words(self, value, path, seen):
        """The first place of each key that has a fixed set of words, with those."""
        if isinstance(value, enum.Enum):
            if (key := re.sub(r"/\d+", "", path)) not in seen:
                seen.add(key)
                yield path, [each.value for each in type(value)]
        elif isinstance(value, tuple | msgspec.Struct):
            for key, each in enumerate(value) if isinstance(value, tuple) else msgspec.structs.asdict(value).items():
                yield from self._words(each, f"{path}/{key}", seen)

    def with_word(self, saved, path, word):
        holder = saved = copy.deepcopy(saved)
        *way, last = path.split("/")[1:]
        for key in way:
            holder = holder[int(key) if key.isdigit() else key]
        holder[last] = word
        return json.dumps(saved).encode()


class KeptDiagnosis(SavedDiagnosis):
    """From `diagnose --json`, with what a seed has kept: the history and its marks, snapshots and a rollback."""

    def store(self, folder):
        command = [sys.executable, "-P", "-m", "p2pavg"]
        with contextlib.ExitStack() as stack:
            data = stack.enter_context(tempfile.TemporaryDirectory())
            line = [*command, "dht", "--name=seed", "--host-maddrs=127.0.0.1:0", f"--data-dir={data}", "--http=0"]
            process = stack.enter_context(subprocess.Popen(line, stderr=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            seed = next(each.split()[-1] for each in process.stderr if "Running a DHT instance" in each)
            trainers = [self._start_trainer(stack, seed, name) for name in ("paris", "tokyo", "oslo")]
            self._train_all(trainers, [1.0, 2.0, 9.0], loss=1.0)
            assert run_command("rollback", "--run-id=run", "--epoch=4", "--initial-peers", seed) == 0
            with contextlib.suppress(ValueError), trainers[2].dht, trainers.pop():
                raise ValueError
            self._train_all(trainers, [1.0, math.nan], loss=9.0)
            with (folder / "diagnosis.json").open("wb") as file:
                subprocess.run([*command, "diagnose", "--json", "--initial-peers", seed], stdout=file, check=False)
        return self.resume(folder)

    def _train_all(self, trainers, gradients, loss):
        """For several of the seed's crawls."""

        def train(optimizer, gradient):
            for _ in range(40):
                time.sleep(0.5)
                optimizer.param_groups[0]["params"][0].grad = torch.full((4, 3), gradient)
                optimizer.step()
                optimizer.log_metrics({"loss": loss})

        with ThreadPoolExecutor(len(trainers)) as pool:
            list(pool.map(train, trainers, gradients))


DIAGNOSES = {"diagnosis": SavedDiagnosis(), "diagnosis-kept": KeptDiagnosis()}
OUTPUTS = {"pulled-model": PulledModel(), "pickled-settings": Settings(), **DIAGNOSES}

"""`p2pavg pull`."""

import concurrent.futures
import errno
import os
import signal

import pytest
import safetensors.torch
import torch

import p2pavg
from p2pavg import cli
from p2pavg.run.header import Pretrained
from tests.optim.trainers import INNER, until


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(cli, "configure_logging", lambda verbose: None)
    handler = signal.getsignal(signal.SIGTERM)

    def run(*argv):
        try:
            status = cli.main(["pull", *map(str, argv)])
        except SystemExit as stop:
            status = stop.code
        return status, capsys.readouterr().err

    yield run
    signal.signal(signal.SIGTERM, handler)


class Trainer:
    def __init__(self, dht):
        self.dht, self.address = dht, str(dht.get_visible_maddrs()[0])
        self.model = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        options = {"batch_size": 4, "num_inner_steps": 1, "inner_optimizer": INNER, "matchmaking_time": 0}
        self.optimizer = p2pavg.DiLoCoOptimizer(dht=self.dht, run_id="run", model=self.model, **options)
        self.step()

    def step(self):
        self.model(torch.ones(1, 2, 2, 2)).square().sum().backward()
        self.optimizer.step()


@pytest.fixture
def trainer():
    with p2pavg.DHT() as dht:
        yield Trainer(dht)


def read(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def test_it_writes_the_model_with_its_epoch_also_with_the_file_right_after_the_peers(run, trainer, tmp_path):
    (link := tmp_path / "link.safetensors").symlink_to(path := tmp_path / "model.safetensors")
    assert run("--run-id", "run", "--initial-peers", trainer.address, link) == (0, "")
    metadata, tensors = read(path)
    assert metadata == {"format": "pt", "run_id": "run", "epoch": "1", "samples": "4"}
    torch.testing.assert_close(tensors, dict(trainer.model.state_dict()), rtol=0, atol=0)
    (usual := tmp_path / "usual").touch()
    assert (sorted(tmp_path.iterdir()), link.is_symlink()) == ([link, path, usual], True)
    assert path.stat().st_mode == usual.stat().st_mode


def in_background(run, *argv):
    """The command sets a signal's handler, so it is the test that goes on in another thread."""

    def start(test):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            done = pool.submit(test)
            done.add_done_callback(lambda _: done.exception() and os.kill(os.getpid(), signal.SIGTERM))
            status = run(*argv)
            done.result()
        return status

    return start


def test_every_ends_with_the_final_model_for_which_the_trainer_waits(run, trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("p2pavg.run.keeping.follower.POLL_SECONDS", 0.1)
    path = tmp_path / "model.safetensors"

    def train():
        until(path.exists)
        trainer.step()
        trainer.optimizer.finish()
        trainer.optimizer.shutdown()

    start = in_background(run, "--initial-peers", trainer.address, "--run-id", "run", "--every", 10, path)
    assert start(train)[0] == 0
    torch.testing.assert_close(read(path)[1], dict(trainer.model.state_dict()), rtol=0, atol=0)


def test_every_keeps_a_file_that_is_better_than_the_final_model_and_fails(run, trainer, tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({}, path, metadata := {"run_id": "run", "epoch": "9", "samples": "36"})
    trainer.optimizer.finish()
    status, error = run("--initial-peers", trainer.address, "--run-id", "run", "--every", 1, path)
    assert (status, "pull the final model to another path" in error, read(path)[0]) == (1, True, metadata)


def test_a_folder_gets_the_weights_of_a_run_that_isnt_a_callbacks(run, trainer, tmp_path):
    assert run("--run-id", "run", "--initial-peers", trainer.address, f"{tmp_path}/new/out/")[0] == 0
    assert [each.name for each in (tmp_path / "new/out").iterdir()] == ["model.safetensors"]


def test_a_folder_that_would_lack_weights_is_not_written(run, trainer, tmp_path):
    trainer.optimizer._model.pretrained = Pretrained({"config.json": b"{}"}, "model.safetensors", {}, "it froze \x1b")
    status, error = run("--run-id", "run", "--initial-peers", trainer.address, tmp_path)
    assert (status, "since it froze \\x1b. Pull to a file" in error, list(tmp_path.iterdir())) == (1, True, [])


def test_a_folder_has_each_name_of_a_tied_tensor_and_isnt_mixed_with_another_kind(run, trainer, tmp_path):
    names = {"one": "bias", "other": "bias"}
    trainer.optimizer._model.pretrained = Pretrained({"adapter_config.json": b"{}"}, "adapter_model.safetensors", names)
    assert run("--run-id", "run", "--initial-peers", trainer.address, tmp_path)[0] == 0
    assert read(tmp_path / "adapter_model.safetensors")[1].keys() == names.keys()
    trainer.optimizer._model.pretrained = Pretrained({"config.json": b"{}"}, "model.safetensors", names)
    status, error = run("--run-id", "run", "--initial-peers", trainer.address, tmp_path)
    assert (status, "another model's adapter_config.json" in error, len(list(tmp_path.iterdir()))) == (2, True, 2)


def test_a_peer_cant_name_the_files_of_a_folder(run, trainer, tmp_path):
    trainer.optimizer._model.pretrained = Pretrained({"../evil": b"{}"}, "model.safetensors", {})
    status, error = run("--run-id", "run", "--initial-peers", trainer.address, "--timeout", 0.05, f"{tmp_path}/out/")
    assert (status, "malformed" in error, list(tmp_path.iterdir())) == (1, True, [])


def test_a_failure_leaves_the_old_file(run, trainer, tmp_path, monkeypatch):
    (path := tmp_path / "model.safetensors").write_text("old")
    status, error = run("--initial-peers", trainer.address, "--run-id", "typo", "--timeout", 1, path)
    assert (status, "no peer of this network has that run_id" in error) == (1, True)

    def fill_the_disk(tensors, draft, metadata):
        draft.write_text("half")
        raise safetensors.SafetensorError("No space left on device")

    def report_it_late(descriptor):  # as NFS does
        raise OSError(errno.ENOSPC, "No space left on device")

    for name, stand_in in [("os.fsync", report_it_late), ("safetensors.torch.save_file", fill_the_disk)]:
        monkeypatch.setattr(name, stand_in)
        status, error = run("--initial-peers", trainer.address, "--run-id", "run", path)
        assert (status, "No space left" in error) == (2, True)
        assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--run-id run out", "give --initial-peers"),
        ("--initial-peers 127.0.0.1:1 out", "--run-id"),
        ("--initial-peers 127.0.0.1:1 --run-id run", "give the PATH"),
        ("--initial-peers 127.0.0.1:1 --run-id run pipe/out/", "pipe is a file"),
        ("--initial-peers 127.0.0.1:1 --run-id run --epoch -1 out", "0 or more"),
        ("--initial-peers 127.0.0.1:1 --run-id run --epoch 1 --every 1 out", "not allowed with"),
        (
            f"--initial-peers 127.0.0.1:1 --run-id {'r' * 513} out",
            "run_id must be a string of 1 to 512 characters, and has 513",
        ),
        ("--initial-peers 127.0.0.1:1 --run-id run no/out", "no such directory"),
        ("--initial-peers 127.0.0.1:1 --run-id run pipe", "not a regular file"),
        ("--initial-peers 127.0.0.1:1 --run-id run --every 0 out", "1 or more"),
        ("--initial-peers 127.0.0.1:1 --run-id run --timeout nan out", "seconds"),
    ],
)
def test_mistakes_are_named_at_once(run, tmp_path, monkeypatch, line, complaint):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    status, error = run(*line.split())
    assert (status, complaint in error, error.count("\n")) == (2, True, 1), error

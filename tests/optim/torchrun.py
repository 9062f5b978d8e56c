"""Runs a module of the tests on two ranks, over loopback."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def rank_environment():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def set_up_rank(rank):
    """Returns the backend. NCCL refuses two ranks on one GPU, unless they claim to be on different hosts."""
    import torch  # only here, so that a launcher doesn't wait for it

    from tests.devices import DEVICE

    if DEVICE.type == "cpu":
        return "gloo"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
    return "nccl"


def command(module, *arguments):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, "-m", module, *arguments]


def torchrun(module, *arguments):
    with subprocess.Popen(
        command(module, *arguments),
        cwd=ROOT,
        env=rank_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.stdout.read()
        except BaseException:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            raise
    assert process.returncode == 0, output
    return output

"""Sites of several ranks, on gloo or NCCL. One launch runs all the cases, since each rank has to import torch.

The ranks are started directly, which saves a third import. The test of the example trainer uses torchrun.
"""

import contextlib
import subprocess
import sys

from tests.optim.torchrun import ROOT, rank_environment


def test_ddp_and_fsdp2_sites_join_stream_and_resume_and_the_backend_keeps_the_contract(tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests.optim.site.gloo_program",
        (tmp_path / "rendezvous").as_uri(),
        tmp_path / "dcp",
    ]
    with contextlib.ExitStack() as stack:
        log, ranks = stack.enter_context((tmp_path / "log").open("a")), []
        # In a session each, as under torchrun, so that Linux gives them their share of a busy machine.
        options = {"cwd": ROOT, "env": rank_environment(), "stdout": log, "stderr": log, "start_new_session": True}
        for rank in "01":
            ranks.append(subprocess.Popen([*command, rank], **options))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        statuses = [rank.wait() for rank in ranks]
    output = (tmp_path / "log").read_text()
    assert statuses == [0, 0], output
    assert output.count("passed") == 2

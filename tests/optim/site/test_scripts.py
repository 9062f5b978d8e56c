"""A sample of `scripts/campaign sites`, and how `scripts/benchmark sites` judges what it has measured."""

import argparse
import subprocess
import sys

import pytest

from scripts.benchmarks import sites
from tests.optim.torchrun import ROOT, rank_environment


@pytest.mark.skipif(sys.platform != "linux", reason="the campaign's processes need Linux")
def test_a_site_of_two_ranks_resumes_at_three_with_a_plain_peers_bits():
    command = [sys.executable, "-m", "scripts.campaigns.sites", "resume-fsdp2-fsdp3"]
    ended = subprocess.run(command, cwd=ROOT, env=rank_environment(), capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "resume-fsdp2-fsdp3: passed" in ended.stdout


def test_the_benchmark_holds_each_rank_to_its_phases_limit(monkeypatch, capsys, tmp_path):
    def measured(**peaks):
        return lambda *_: {phase: [sites.Usage(each, [1.0]) for each in ranks] for phase, ranks in peaks.items()}

    base = [100, 200, 200, 200]
    monkeypatch.setattr(sites, "measure_without", measured(trains=base, serves=base))
    monkeypatch.setattr(sites, "measure_with", measured(trains=[145, 220, 220, 246], serves=[170, 220, 220, 220]))
    over = sites.report(argparse.Namespace(inner_steps=16), tmp_path, 4, parameters=10)
    assert over == ["a rank adds 4.60 bytes while it trains, and the limit is 4.5"]
    assert "| 4 | serves | 7.0, 2.0, 2.0, 2.0 |" in capsys.readouterr().out

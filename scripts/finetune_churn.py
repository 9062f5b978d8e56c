"""Fine-tune distilgpt2 on four peers over loopback, kill one, start another, and check the result.

    .venv/bin/python scripts/finetune_churn.py

Each peer is docs/examples/causal_lm.py. It downloads the model, and needs about 8 GB of memory.
"""

import argparse
import contextlib
import multiprocessing
import os
import queue
import re
import runpy
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from p2pavg import DHT
from p2pavg.cli.demo.data import load_corpus

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "causal_lm.py"
PRELOAD = ["p2pavg.optim", "transformers.models.gpt2.modeling_gpt2", "transformers.models.auto.tokenization_auto"]
PEERS = 4
KILL_AFTER, JOIN_AFTER = 1, 2  # epochs
SILENCE_SECONDS = 900


def run_site(argv: list[str], output: Connection) -> None:
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.argv[1:] = argv
    runpy.run_path(str(EXAMPLE), run_name="__main__")


class Sites:
    """They are forks of one server, so the imports are paid for once."""

    def __init__(self, options: list[str], stack: contextlib.ExitStack) -> None:
        self.processes: list[BaseProcess] = []
        self.lines: queue.Queue[tuple[int, str | None]] = queue.Queue(1000)
        self._options, self._stack = options, stack
        os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOAD)

    def start(self) -> None:
        site, (ours, theirs) = len(self.processes), self._context.Pipe(duplex=False)
        with theirs:
            process = self._context.Process(target=run_site, args=([*self._options, f"--site={site}"], theirs))
            process.start()
        self._stack.callback(process.kill)
        self.processes.append(process)
        threading.Thread(target=self._read, args=(site, ours), daemon=True).start()

    def _read(self, site: int, pipe: Connection) -> None:
        with pipe, open(pipe.fileno(), closefd=False) as stream:
            for line in stream:
                self.lines.put((site, line.rstrip()))
        self.lines.put((site, None))


def watch(sites: Sites) -> list[str]:
    """Kill and start on cue, and return what each site printed."""
    outputs, ended, killed = [""] * (PEERS + 1), 0, False
    while ended < len(sites.processes):
        site, line = sites.lines.get(timeout=SILENCE_SECONDS)
        if line is None:
            ended += 1
            sites.processes[site].join()
            if (status := sites.processes[site].exitcode) and not (site == 0 and killed):
                sys.exit(f"site-{site} ended with status {status}")
            continue
        print(f"site-{site}: {line}", flush=True)
        outputs[site] += line + "\n"
        if site == 0 and f"epoch {KILL_AFTER}:" in line:
            time.sleep(1)  # into its next epoch
            print("Killing site-0", flush=True)
            sites.processes[0].kill()
            killed = True
        if site == 1 and f"epoch {JOIN_AFTER}:" in line:
            print(f"Starting site-{PEERS}", flush=True)
            sites.start()
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10, help="enough for the late site to start before the end")
    parser.add_argument("--inner-steps", type=int, default=2)
    arguments, corpus = parser.parse_args(), load_corpus(None)
    with contextlib.ExitStack() as stack:
        text = Path(stack.enter_context(tempfile.TemporaryDirectory()), "text")
        text.write_bytes(corpus.train + corpus.held_out)
        seed = stack.enter_context(DHT([], name="seed"))
        options = [f"--data={text}", f"--initial-peers={seed.get_visible_maddrs()[0]}", f"--expected-sites={PEERS}"]
        options += [f"--epochs={arguments.epochs}", f"--inner-steps={arguments.inner_steps}"]
        sites = Sites(
            [*options, "--batch-size=2", "--context=64", "--freeze-embeddings", "--matchmaking-time=2"], stack
        )
        for _ in range(PEERS):
            sites.start()
        outputs = watch(sites)
    before = float(re.findall(r"held-out loss of \S+ (\S+)", outputs[1])[0])
    finals = re.findall(r"final held-out loss: (\S+), sha256 (\w+)", "".join(outputs))
    after, digests = float(finals[0][0]), {digest for _, digest in finals}
    print(f"\nHeld-out loss {before:.3f} -> {after:.3f}; {len(finals)} replicas with {len(digests)} distinct digests")
    if len(finals) != PEERS or len(digests) != 1 or after >= before or f"{PEERS} peers" not in outputs[PEERS]:
        sys.exit("FAILED: the replicas differ, the loss didn't fall, or the late site was in no round")


if __name__ == "__main__":
    main()

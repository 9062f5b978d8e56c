"""Fine-tune distilgpt2 on four peers over loopback, kill one, start another, and check the result.

    .venv/bin/python scripts/finetune_churn.py

Each peer is docs/examples/causal_lm.py. It downloads the model, and needs about 14 GB of memory.
"""

import argparse
import contextlib
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from p2pavg import DHT
from p2pavg.cli.demo.data import load_corpus

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "causal_lm.py"
PEERS = 4
KILL_AFTER, JOIN_AFTER = 2, 3  # epochs
SILENCE_SECONDS = 900


class Sites:
    def __init__(self, options: list[str], stack: contextlib.ExitStack) -> None:
        self.processes: list[subprocess.Popen[str]] = []
        self.lines: queue.Queue[tuple[int, str | None]] = queue.Queue(1000)
        self._options, self._stack = options, stack

    def start(self) -> None:
        site = len(self.processes)
        process = subprocess.Popen(
            [sys.executable, EXAMPLE, *self._options, f"--site={site}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self.processes.append(process)
        threading.Thread(target=self._read, args=(site, process), daemon=True).start()

    def _read(self, site: int, process: subprocess.Popen[str]) -> None:
        for line in process.stdout or ():
            self.lines.put((site, line.rstrip()))
        self.lines.put((site, None))


def watch(sites: Sites) -> list[str]:
    """Kill and start on cue, and return what each site printed."""
    outputs, ended = [""] * (PEERS + 1), 0
    while ended < len(sites.processes):
        site, line = sites.lines.get(timeout=SILENCE_SECONDS)
        if line is None:
            ended += 1
            if sites.processes[site].wait() > 0:
                sys.exit(f"site-{site} failed")
            continue
        print(f"site-{site}: {line}", flush=True)
        outputs[site] += line + "\n"
        if site == 0 and f"epoch {KILL_AFTER}:" in line:
            time.sleep(2)  # into its next epoch
            print("Killing site-0", flush=True)
            sites.processes[0].kill()
        if site == 1 and f"epoch {JOIN_AFTER}:" in line:
            print(f"Starting site-{PEERS}", flush=True)
            sites.start()
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--inner-steps", type=int, default=3)
    arguments, corpus = parser.parse_args(), load_corpus(None)
    with contextlib.ExitStack() as stack:
        text = Path(stack.enter_context(tempfile.TemporaryDirectory()), "text")
        text.write_bytes(corpus.train + corpus.held_out)
        seed = stack.enter_context(DHT(name="seed"))
        options = [f"--data={text}", f"--initial-peers={seed.get_visible_maddrs()[0]}", f"--expected-sites={PEERS}"]
        options += [f"--epochs={arguments.epochs}", f"--inner-steps={arguments.inner_steps}"]
        sites = Sites([*options, "--batch-size=2", "--context=64", "--matchmaking-time=2"], stack)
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

"""Fine-tune distilgpt2 with LoRA on three peers over loopback, through a kill, while `p2pavg pull` feeds an evaluation.

    scripts/campaign finetune

Each peer is docs/examples/lora.py. One is killed, and a new one takes its place. From then on, epochs in which
`p2pavg pull --every 1` runs are compared with epochs in which it is suspended. The evaluation stands for another
machine, so it then runs only in every fifth epoch, which isn't timed.

It downloads the model, and needs about 5 GB of memory.
"""

import contextlib
import itertools
import multiprocessing
import os
import queue
import re
import runpy
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from p2pavg import DHT, cli
from p2pavg.cli.demo.data import load_corpus
from scripts.rig.arguments import make_parser
from scripts.rig.processes import Process, cpu_seconds

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "lora.py"
MODEL = "distilbert/distilgpt2"
PRELOAD = ["p2pavg.integrations.transformers", "peft", "transformers.models.gpt2.modeling_gpt2"]
PEERS, KILL_AFTER = 3, 2
CONTEXT, HELD_OUT_WINDOWS = 64, 8
MAX_SLOWDOWN = 0.05
SILENCE_SECONDS = 900
WITH, WITHOUT, UNTIMED = ("pull",), (), ("pull", "evaluation")  # what runs beside the trainers
TURNS = (WITH, WITHOUT, WITHOUT, WITH, UNTIMED)  # in this order, a drift in the machine's speed cancels


def train(*argv: str) -> None:
    sys.argv[1:] = argv
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def pull(*argv: str) -> None:
    sys.exit(cli.main(["pull", *argv]))


def evaluate(folder: str) -> None:
    """The newest file each time, until the last has been done."""
    import torch
    from peft import LoraConfig, get_peft_model
    from safetensors import safe_open
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), LoraConfig(task_type="CAUSAL_LM")).eval()
    tokens = AutoTokenizer.from_pretrained(MODEL)(Path(folder, "held-out").read_text(), verbose=False).input_ids
    windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    windows = windows[:: len(windows) // HELD_OUT_WINDOWS][:HELD_OUT_WINDOWS]

    def report(epoch: str) -> None:
        with torch.no_grad():
            print(f"loss {float(model(windows, labels=windows).loss):.4f} at epoch {epoch}", flush=True)

    report(done := "0")  # a new adapter changes nothing
    is_last = False
    while not is_last:
        time.sleep(0.2)
        is_last = Path(folder, "ended").exists()
        with contextlib.suppress(FileNotFoundError), safe_open(Path(folder, "pulled.safetensors"), "pt") as file:
            if (epoch := file.metadata()["epoch"]) != done:
                if model.load_state_dict(file.get_tensors(), strict=False).unexpected_keys:
                    sys.exit("the file has tensors that the model lacks")
                report(done := epoch)


def _redirected(output: Connection, function: Callable[..., None], *arguments: str) -> None:
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    function(*arguments)


class Processes:
    """They are forks of one server, so the imports are paid for once."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.live: dict[str, Process] = {}
        self.lines: queue.Queue[tuple[str, str | None, float]] = queue.Queue(1000)
        self._stack = stack
        multiprocessing.set_forkserver_preload(PRELOAD)

    def start(self, name: str, function: Callable[..., None], *arguments: str) -> None:
        process = Process(name, _redirected, function, *arguments, start_method="forkserver")  # this one has threads
        self.live[name] = self._stack.enter_context(process)
        threading.Thread(target=self._read, args=(name, os.dup(process.pipe.fileno())), daemon=True).start()

    def _read(self, name: str, descriptor: int) -> None:
        with os.fdopen(descriptor) as stream:
            for line in stream:
                self.lines.put((name, line.rstrip(), time.monotonic()))
        self.lines.put((name, None, time.monotonic()))

    def cpu_seconds(self, prefix: str) -> float:
        return sum(cpu_seconds(process.pid) for name, process in self.live.items() if name.startswith(prefix))


class Cost(NamedTuple):
    """Since the start, or of one epoch."""

    seconds: float
    trainers: float  # processor time
    puller: float


class Director:
    """Kills, starts and suspends on cue."""

    def __init__(self, processes: Processes, start_site: Callable[[int], None], folder: Path, epochs: int) -> None:
        self.losses: dict[int, float] = {}
        self.costs: dict[bool, list[Cost]] = {True: [], False: []}  # by whether the puller ran
        self._processes, self._start_site, self._folder, self._epochs = processes, start_site, folder, epochs
        self._turns, self._turn = itertools.cycle(TURNS), UNTIMED
        self._mark = Cost(0, 0, 0)
        self._new_peer_trains = False

    def run(self) -> None:
        live = self._processes.live
        while live:
            name, line, now = self._processes.lines.get(timeout=SILENCE_SECONDS)
            if line is None:
                self._on_exit(name)
                continue
            print(f"{name}: {line}", flush=True)
            if found := re.fullmatch(r"loss (\S+) at epoch (\d+)", line):
                self.losses[int(found[2])] = float(found[1])
            elif found := re.search(r"epoch (\d+): (\d+) peer", line):
                self._new_peer_trains |= name == f"site-{PEERS}" and int(found[2]) == PEERS
                if name == "site-1":
                    self._on_epoch(int(found[1]), now)

    def _on_exit(self, name: str) -> None:
        if (process := self._processes.live.pop(name, None)) is None:  # it was killed
            return
        if status := process.exit_status():
            sys.exit(f"FAILED: {name} ended with status {status}")
        if name == "pull":  # it ends by itself, with the final model
            (self._folder / "ended").touch()

    def _on_epoch(self, epoch: int, now: float) -> None:
        processes = self._processes
        if epoch == KILL_AFTER:
            time.sleep(1)  # into its next epoch
            print(f"Killing site-0, and starting site-{PEERS}", flush=True)
            processes.live.pop("site-0").kill()
            self._start_site(PEERS)
        if self._new_peer_trains and epoch < self._epochs:
            mark = Cost(now, processes.cpu_seconds("site"), processes.cpu_seconds("pull"))
            if self._turn != UNTIMED:
                cost = Cost(*(new - old for new, old in zip(mark, self._mark, strict=True)))
                self.costs[self._turn == WITH].append(cost)
            self._mark, self._turn = mark, UNTIMED if epoch == self._epochs - 1 else next(self._turns)
            for name in UNTIMED:
                processes.live[name].send_signal(signal.SIGCONT if name in self._turn else signal.SIGSTOP)


def judge(director: Director, adapters: list[bytes]) -> None:
    losses, costs = director.losses, director.costs
    print(f"\nHeld-out loss {losses[0]:.3f} -> {losses[max(losses)]:.3f}, over {len(losses) - 1} pulled files")
    print(f"{len(adapters)} peers ended, with {len(set(adapters))} distinct adapters")
    if len(adapters) != PEERS or len(set(adapters)) != 1 or losses[max(losses)] >= losses[0]:
        sys.exit("FAILED: the adapters differ, or the loss didn't fall")
    if min(map(len, costs.values())) < 2:
        sys.exit("FAILED: the new peer came too late for a comparison; pass more --epochs")
    means = {pulling: Cost(*map(statistics.mean, zip(*each, strict=True))) for pulling, each in costs.items()}
    errors = {key: statistics.variance(each.seconds for each in costs[key]) / len(costs[key]) for key in costs}
    for pulling, mean in means.items():
        print(
            f"{'With' if pulling else 'Without'} the pull, {len(costs[pulling])} epochs: {mean.seconds:.2f} s each; "
            f"processor time {mean.trainers:.2f} s for the trainers, {mean.puller:.3f} s for the pull"
        )
    slowdown, error = means[True].seconds / means[False].seconds - 1, sum(errors.values()) ** 0.5 / means[False].seconds
    print(f"The pull makes an epoch {slowdown:+.1%} longer, with a standard error of {error:.1%}")
    if slowdown > MAX_SLOWDOWN:
        sys.exit(f"FAILED: that is over {MAX_SLOWDOWN:.0%}. On a busy machine, compare the processor times")


def main() -> None:
    parser = make_parser("campaign finetune", __doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--inner-steps", type=int, default=4)
    arguments, corpus = parser.parse_args(), load_corpus(None)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "text").write_bytes(corpus.train)
        (folder / "held-out").write_bytes(corpus.held_out)
        seed = str(stack.enter_context(DHT([], name="seed")).get_visible_maddrs()[0])
        os.environ.update(P2PAVG_INITIAL_PEERS=seed, OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
        os.environ.update(TRANSFORMERS_VERBOSITY="error", PYTHONWARNINGS="ignore:fan_in_fan_out")
        options = [f"--model={MODEL}", f"--data={folder / 'text'}", f"--context={CONTEXT}", "--use-cpu"]
        options += [f"--inner-steps={arguments.inner_steps}", f"--max-steps={arguments.epochs * arguments.inner_steps}"]
        options += ["--per-device-train-batch-size=1", "--learning-rate=1e-3", "--disable-tqdm=true"]
        processes = Processes(stack)

        def start_site(site: int) -> None:
            processes.start(f"site-{site}", train, *options, f"--output-dir={folder / f'site-{site}'}")

        for site in range(PEERS):
            start_site(site)
        processes.start("pull", pull, "--run-id=lora", "--every=1", "--timeout=600", str(folder / "pulled.safetensors"))
        processes.start("evaluation", evaluate, str(folder))
        (director := Director(processes, start_site, folder, arguments.epochs)).run()
        judge(director, [each.read_bytes() for each in folder.glob("site-*/adapter_model.safetensors")])


if __name__ == "__main__":
    main()

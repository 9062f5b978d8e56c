"""The cases, by name. Most run one story twice, with plain peers and with sharded sites, and compare the bits."""

import contextlib
import functools
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from scripts.campaigns.sites import program
from scripts.campaigns.sites.layouts import PLAIN, Layout, fsdp
from scripts.campaigns.sites.swarm import Swarm, agreed, stop, wait_for
from scripts.campaigns.sites.trainer import STEPS, Peer, Recipe
from scripts.rig.checks import require
from scripts.rig.processes import open_command
from scripts.rig.ranks import Job, Raised, hear, together, train_through_join

Case = Callable[[Swarm], None]
Trace = Mapping[object, str]  # a model's bits, after each step or other event

BLOCKING, STREAMING = Recipe(), Recipe(streams=True)
MODES = {"blocking": BLOCKING, "streaming": STREAMING}
MIDDLE, END = STEPS + 2, 2 * STEPS + 3  # at the first, a fragment has just been launched
HSDP, TP, FSDP_TP = Layout("hsdp", 4), Layout("tp", 2), Layout("fsdp+tp", 4)
WAIT_SECONDS = 3  # in which a site takes a few steps, and comes to wait for a peer
FROZEN = "adapters", "unfrozen"  # the variants in which other first weights would be another base model

_plain_traces: dict[Recipe, Trace] = {}


def require_same(got: Trace, expected: Trace, what: str) -> None:
    require(got, f"{what} took no step")
    if wrong := [key for key in got if got[key] != expected.get(key)]:
        require(False, f"{what} differs from a plain peer at {wrong[0]!r}, and at {len(wrong)} of {len(got)} in all")


def train_to(jobs: Sequence[Job], end: int) -> Trace:
    """That of the first job."""
    traces = together(jobs, "train_to", end)[0]
    require(all(each == traces[0] for each in traces), f"the ranks of {jobs[0].name} have different models")
    return traces[0]


def train_to_the_end(jobs: Sequence[Job], end: int = END) -> Trace:
    trace = {**train_to(jobs, end), "finish": agreed(jobs, "finish")}
    require(agreed(jobs, "peers_in_last_epoch") == len(jobs), "some peer missed the last epoch")
    return trace


def plain_trace(swarm: Swarm, recipe: Recipe) -> Trace:
    """Of the first of two plain peers. It is made in a swarm of its own."""
    if recipe not in _plain_traces:
        with Swarm(swarm.folder / "plain") as own:
            _plain_traces[recipe] = train_to_the_end(own.start([PLAIN, PLAIN], recipe))
    return _plain_traces[recipe]


def require_no_warning(jobs: Sequence[Job], pattern: str) -> None:
    said = [text for job in together(jobs, "warnings") for rank in job for text in rank if re.search(pattern, text)]
    require(not said, f"it warned: {said[:1]}")


# Sites of several sizes in one run


def require_named(site: Job, rank: int) -> None:
    for answer in hear([site], may_raise=True)[0]:
        named = isinstance(answer, Raised) and "AllreduceException" in answer.kinds and f"rank {rank}" in answer.message
        require(named, f"rank {rank} was killed, and another said {answer}")


def require_one_crash(swarm: Swarm, name: str, rank: int) -> None:
    departed = [each for each in json.loads(swarm.command("diagnose", "--json"))["departed"] if each["run_id"]]
    require([(each["name"], each["was_training"]) for each in departed] == [(name, True)], f"the swarm lost {departed}")
    require(f"rank {rank}" in departed[0]["detail"], f"the swarm only knows that {departed[0]['detail']}")


def life(recipe: Recipe, swarm: Swarm) -> None:
    """Real gradients and AdamW, through a join, a kill and a resume at another size."""
    recipe, saved = replace(recipe, real=True), swarm.folder / "checkpoint"
    old = swarm.start([PLAIN, fsdp(1), fsdp(2)], recipe)
    together(old, "train_to", STEPS + 1)
    first_loss = old[0].call("evaluate")[0]

    (site,) = swarm.start([fsdp(3)], recipe, number=3, seed=1)
    step = train_through_join(old, site, STEPS)
    require(agreed([*old, site], "peers_in_last_epoch") == 4, "the joiner missed an epoch")
    if not recipe.streams:  # or each has steps of its own in some fragments
        agreed([*old, site], "bits")
    together([*old, site], "train_to", step := step + 2)
    site.call("save", "dcp", saved)

    site.send("train_without_model", step + 2 * STEPS)  # so it waits in `step`, for the others
    time.sleep(WAIT_SECONDS)
    site.kill_rank(1)
    require_named(site, 1)
    together(old, "train_to", step + 2 * STEPS)
    require(agreed(old, "peers_in_last_epoch") == 3, "the others didn't go on together")
    site.kill()
    require_one_crash(swarm, "peer-3", 1)

    (site,) = swarm.start([fsdp(2)], recipe, number=3, seed=2)
    require(agreed([site], "load", "dcp", saved) == step, "it resumed at another step")
    train_to_the_end([*old, site], train_through_join(old, site, STEPS) + 1)
    losses = [each for job in together([*old, site], "evaluate") for each in job]
    require(max(losses) - min(losses) < 1e-4 and losses[0] < first_loss, f"the loss went from {first_loss} to {losses}")
    require_no_warning([*old, site], "drift|differ|checkpoint")


def kill(rank: int, swarm: Swarm) -> None:
    """Between two calls, with a fragment in flight. The other peer goes on before any rank of the site calls again."""
    site, peer = swarm.start([fsdp(3), PLAIN], STREAMING)
    together([site, peer], "train_to", MIDDLE)
    site.kill_rank(rank)
    peer.call("train_to", 4 * STEPS)
    require(peer.call("peers_in_last_epoch") == [1], "the site was still counted")
    site.send("step")
    require_named(site, rank)
    site.call("stop")


# The same bits in every layout


def same_bits(layout: Layout, recipes: Sequence[Recipe], swarm: Swarm) -> None:
    """Beside a plain peer. Then, with real gradients, it joins one and evaluates around `finish`."""
    swarm.open_meeting()
    jobs = swarm.open_job(layout), swarm.open_job(PLAIN)
    for number, recipe in enumerate(recipes):
        for at, (job, own) in enumerate(zip(jobs, (layout, PLAIN), strict=True)):
            job.send("start", Peer(swarm.address, f"run {number}", recipe, own, at, options={"expected_peers": 2}))
        hear(jobs)
        require_same(train_to_the_end(jobs), plain_trace(swarm, recipe), f"with {recipe}, the site")
        together(jobs, "stop")

    site, peer = jobs
    recipe = replace(recipes[-1], real=True)
    peer.call("start", Peer(swarm.address, "real", recipe, number=1))
    peer.call("train_to", STEPS + 1)
    site.call("start", Peer(swarm.address, "real", recipe, layout, seed=int(recipe.variant not in FROZEN)))
    together(jobs, "train_to", train_through_join([peer], site, STEPS) + 3)
    site.call("evaluate")
    together(jobs, "finish")
    losses = [each for job in together(jobs, "evaluate") for each in job]
    tolerance = 0.02 if recipe.variant in ("bf16", "dtypes") else 1e-5
    require(math.isclose(min(losses), max(losses), rel_tol=tolerance), f"the same model has the losses {losses}")
    agreed(jobs, "bits")
    require_no_warning(jobs, "drift")


def subgroups(recipe: Recipe, swarm: Swarm) -> None:
    """One job is two sites, of the ranks 0 and 2 and of 1 and 3."""
    swarm.open_meeting()
    job = swarm.open_job(fsdp(4))
    job.call("start", Peer(swarm.address, "run", recipe, fsdp(2), options={"expected_peers": 2}))
    trace = job.call("train_to", END)[0] | {"finish": agreed([job], "finish")}
    require_same(trace, plain_trace(swarm, recipe), "the first site")
    job.call("stop")


# Checkpoints


def resume(way: str, before: Layout, after: Layout, recipe: Recipe, swarm: Swarm) -> None:
    """Both peers save in mid-epoch and go on. New ones resume from there, and have to repeat that."""
    expected, folders = plain_trace(swarm, recipe), (swarm.folder / "site", swarm.folder / "peer")
    site, peer = jobs = swarm.start([before, PLAIN], recipe)
    together(jobs, "train_to", MIDDLE)
    peer.call("save", "files", folders[1])
    site.call("save", way, folders[0])
    require_same(train_to_the_end(jobs), expected, "the site that saved")
    if way == "async_save":
        site.call("wait_until_saved")
    stop(jobs)

    swarm.open_meeting()
    site, peer = jobs = swarm.start([after, PLAIN], recipe, seed=int(recipe.variant not in FROZEN))
    steps = site.call("load", way, folders[0]) + peer.call("load", "files", folders[1])
    require(set(steps) == {MIDDLE}, f"the ranks resumed at the steps {steps}")
    require_same(train_to_the_end(jobs), expected, "the site that resumed")
    require_no_warning(jobs, "checkpoint|reset|differ")


def different_steps(swarm: Swarm) -> None:
    (site,) = swarm.start([fsdp(3)], STREAMING)
    for step in (MIDDLE, MIDDLE + 1):
        site.call("train_to", step)
        site.call("save", "files", swarm.folder / f"step-{step}")
    stop([site])
    (swarm.folder / f"step-{MIDDLE}/2.pt").replace(swarm.folder / f"step-{MIDDLE + 1}/2.pt")
    swarm.open_meeting()
    (site,) = swarm.start([fsdp(3)], STREAMING)
    site.call("load", "files", swarm.folder / f"step-{MIDDLE + 1}")
    site.send("step")
    answers = hear([site], may_raise=True)[0]
    require(all(isinstance(each, Raised) and "ValueError" in each.kinds for each in answers), f"they said {answers}")


def as_with_plain_peers(story: Callable[..., Trace], layouts: Sequence[Layout], recipe: Recipe, swarm: Swarm) -> None:
    with Swarm(swarm.folder / "plain") as own:
        expected = story(own, recipe, *[PLAIN] * len(layouts))
    require_same(story(swarm, recipe, *layouts), expected, "the site")


def changes_streaming(way: str, swarm: Swarm, recipe: Recipe, before: Layout, after: Layout) -> Trace:
    """Which a checkpoint from after `finish` allows."""
    jobs, way = swarm.start([before], recipe), "files" if before == PLAIN else way
    train_to_the_end(jobs, MIDDLE)
    together(jobs, "save", way, saved := swarm.folder / "checkpoint")
    stop(jobs)
    swarm.open_meeting()
    jobs = swarm.start([after], replace(recipe, streams=not recipe.streams), seed=1)
    together(jobs, "load", way, saved)
    return train_to_the_end(jobs, END + STEPS)


def saves_on_signal(swarm: Swarm, recipe: Recipe, before: Layout, after: Layout) -> Trace:
    """While it waits for a peer. It goes on when that comes, and a new site resumes alone."""
    site, peer = jobs = swarm.start([before, PLAIN], recipe)
    together(jobs, "train_to", STEPS + 1)
    site.call("save_on_signal", saved := swarm.folder / "checkpoint")
    site.call("train_to", MIDDLE if recipe.streams else 2 * STEPS - 1)
    site.send("train_to", END)
    time.sleep(WAIT_SECONDS)
    for each in site.ranks:
        each.send_signal(signal.SIGUSR1)
    wait_for(lambda: len(list(saved.glob("saved by *"))) == before.ranks, "the handlers' checkpoint")
    peer.send("train_to", END)
    trace = hear(jobs)[0][0] | {"finish": agreed(jobs, "finish")}
    stop(jobs)
    swarm.open_meeting()
    jobs = swarm.start([after], recipe, seed=1)
    agreed(jobs, "load", "dcp", saved)
    return trace | {f"resumed, {key}": each for key, each in train_to_the_end(jobs).items()}


def interrupted(swarm: Swarm, recipe: Recipe, layout: Layout) -> Trace:
    """Ctrl-C while it waits for a peer. It saves, and goes on."""
    site, peer = jobs = swarm.start([layout, PLAIN], recipe)
    together(jobs, "train_to", STEPS + 1)
    site.send("train_until_interrupted")
    time.sleep(WAIT_SECONDS)
    for each in site.ranks:
        each.send_signal(signal.SIGINT)
    hear([site])
    site.call("save", "dcp", swarm.folder / "checkpoint")
    site.send("catch_up")  # which ends the call that was broken off
    peer.send("train_to", MIDDLE + 1 if recipe.streams else 2 * STEPS)
    hear(jobs)
    return train_to_the_end(jobs)


# Downloads, seeds and readers


def serves_while_idle(swarm: Swarm, recipe: Recipe, donor: Layout, joiner: Layout) -> Trace:
    """No rank of the donor makes a call meanwhile. The joiner goes on alone, with the momentum that it was given."""
    (site,) = swarm.start([donor], recipe)
    site.call("train_to", 2 * STEPS + 1)
    trace = {"pulled": swarm.pull()}
    jobs = swarm.start([joiner], recipe, number=1, seed=1)
    trace["joined"] = agreed(jobs, "catch_up")
    stop([site])
    return trace | train_to_the_end(jobs, 4 * STEPS)


def hands_over(swarm: Swarm, recipe: Recipe, before: Layout, after: Layout) -> Trace:
    """To a seed, from which a new site goes on."""
    swarm.open_seed()
    jobs = swarm.start([before], recipe)
    trace = train_to_the_end(jobs)
    stop(jobs)
    require(swarm.pull() == trace["finish"], "the seed's model isn't the final one")
    jobs = swarm.start([after], recipe, seed=1)
    require(agreed(jobs, "catch_up") == (END, trace["finish"]), "a new site didn't get the final model")
    return {**trace, **train_to_the_end(jobs, 4 * STEPS)}


def rolls_back(swarm: Swarm, recipe: Recipe, layout: Layout) -> Trace:
    """To a snapshot that the seed took while the site was alive."""
    swarm.open_seed()
    (site,) = jobs = swarm.start([layout], recipe)
    trace = {"before": train_to(jobs, STEPS + 1)[STEPS + 1]}  # so far the run has had only one state of epoch 1
    wait_for(lambda: any(each["epoch"] == 1 for each in swarm.snapshots()), "a snapshot of the first epoch")
    site.call("train_to", 3 * STEPS + 2)
    swarm.command("rollback", "--run-id", swarm.run_id, "--epoch", 1)
    step, pulled = agreed(jobs, "train_until_rolled_back"), swarm.pull("--epoch", 1, "--generation", 0)
    require(step <= STEPS + 1, f"it went on to step {step}")
    require(agreed(jobs, "bits") == pulled, "its model isn't the snapshot's")
    return trace | train_to_the_end(jobs)


# The end of the program


@contextlib.contextmanager
def open_torchrun(swarm: Swarm, *arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *arguments]
    variables = os.environ | {"P2PAVG_INITIAL_PEERS": swarm.address, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with open_command(command, swarm.folder / "torchrun.log", environment=variables) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in psutil.Process(process.pid).children(recursive=True):
                    each.kill()


def exits(ending: str, swarm: Swarm) -> None:
    """However its program ends, no rank aborts or prints a traceback, and the seed gets the state."""
    swarm.open_seed()
    with open_torchrun(swarm, "-m", program.__name__, ending, swarm.folder) as process:
        wait_for(lambda: process.poll() is not None, "the end of torchrun")
    said = re.findall(
        r".*(?:Traceback|terminate called|Fatal|Exception ignored).*", Path(swarm.folder, "torchrun.log").read_text()
    )
    require(process.returncode == 0 and not said, f"torchrun exited with {process.returncode}: {said[:1]}")
    epochs = [each["epoch"] for each in swarm.snapshots()]
    require(2 in epochs, f"the seed has the epochs {epochs}, and not the last")
    if ending != "in-flight":
        require(swarm.pull() == (swarm.folder / "bits-0").read_text(), "the seed's model isn't the site's")


def list_cases() -> dict[str, Case]:
    cases: dict[str, Case] = {}

    def add(name: str, case: Callable[..., None], *arguments: Any) -> None:
        cases[name] = functools.partial(case, *arguments)

    for mode, recipe in MODES.items():
        add(f"life-{mode}", life, recipe)
    for rank in (0, 2):
        add(f"kill-rank{rank}", kill, rank)

    others = [Layout(kind, 2) for kind in ("ddp", "columns", "offloaded", "gathered")]
    for layout in (fsdp(1), fsdp(2), fsdp(3), HSDP, TP, FSDP_TP, Layout("ignored", 3), *others):
        add(f"layout-{layout}", same_bits, layout, [BLOCKING, STREAMING])
    add("layout-subgroups", subgroups, STREAMING)
    settings: dict[str, dict[str, Any]] = {
        **{each: {"variant": each} for each in ("tied", "adapters", "unfrozen", "bf16", "dtypes")},
        **{f"outer-{each}": {"outer": each} for each in ("adam", "adafactor", "clipped")},
        "nan": {"nan": True},
        "lossless": {"codec": None},
        "mixed-codecs": {"codec": "mixed"},
    }
    for name, changes in settings.items():
        add(f"setting-{name}", same_bits, fsdp(3), [replace(each, **changes) for each in MODES.values()])
    blended = replace(STREAMING, alpha=0.3)
    add("setting-alpha", same_bits, fsdp(3), [blended, replace(blended, variant="bf16")])

    add("resume-blocking-fsdp3-fsdp2", resume, "dcp", fsdp(3), fsdp(2), BLOCKING)
    pairs = [(fsdp(2), fsdp(3)), (fsdp(3), fsdp(1)), (fsdp(2), PLAIN), (PLAIN, fsdp(2)), (HSDP, TP), (TP, FSDP_TP)]
    for before, after in pairs:
        add(f"resume-{before}-{after}", resume, "dcp", before, after, STREAMING)
    for way in ("async_save", "cpu_offload", "full", "full-everywhere"):
        add(f"resume-{way}", resume, way, fsdp(2), fsdp(3), STREAMING)
    add("resume-full-plain", resume, "full", fsdp(2), PLAIN, STREAMING)
    for way in ("dcp", "full", "full-everywhere"):
        add(f"resume-{way}-ddp", resume, way, Layout("ddp", 2), Layout("ddp", 2), STREAMING)
        add(f"resume-{way}-ddp-fsdp2", resume, way, Layout("ddp", 2), fsdp(2), STREAMING)
        add(f"resume-{way}-outer-adafactor", resume, way, fsdp(2), fsdp(3), replace(STREAMING, outer="adafactor"))
    add("resume-files", resume, "files", fsdp(3), fsdp(3), STREAMING)
    for name in ("outer-adam", "bf16", "adapters"):
        add(f"resume-{name}", resume, "dcp", fsdp(3), fsdp(2), replace(STREAMING, **settings[name]))
    add("resume-different-steps", different_steps)
    for mode, recipe in MODES.items():
        for way, after in (("dcp", fsdp(3)), ("full", fsdp(3)), ("files", fsdp(2))):
            story, saved = functools.partial(changes_streaming, way), replace(recipe, outer="nesterov")
            add(f"resume-no-longer-{mode}-{way}", as_with_plain_peers, story, [fsdp(2), after], saved)

    for mode, recipe in MODES.items():
        with_momentum = replace(recipe, outer="nesterov")
        add(f"signal-{mode}", as_with_plain_peers, saves_on_signal, [fsdp(2), fsdp(3)], recipe)
        add(f"signal-ctrl-c-{mode}", as_with_plain_peers, interrupted, [fsdp(3)], recipe)
        add(f"idle-{mode}", as_with_plain_peers, serves_while_idle, [fsdp(3), fsdp(2)], with_momentum)
        add(f"handover-{mode}", as_with_plain_peers, hands_over, [fsdp(2), fsdp(3)], with_momentum)
        add(f"rollback-{mode}", as_with_plain_peers, rolls_back, [fsdp(3)], with_momentum)
    add("idle-outer-adam", as_with_plain_peers, serves_while_idle, [HSDP, fsdp(3)], replace(STREAMING, outer="adam"))
    for ending in program.ENDINGS:
        add(f"exit-{ending}", exits, ending)
    return cases

"""Sites under Lightning's `ModelParallelStrategy`, whose ranks are `lightning_rank.py`. `matrix.py` calls these."""

import functools
import math
import os
import re
import signal
import time
from pathlib import Path

import torch

from tests.integrations.ordered import closed_seed
from tests.stored import values_of

BATCH, TOTAL, SAVED = 12, 18, 9
SAVES_AT_LAST = {"ModelCheckpoint": {"save_on_exception": True}}
WAITING = {"min_peers": 2, "timeout_waiting_for_peers": 10_000}
STREAMING = {"num_fragments": 2, "overlap_steps": 1}
JOB = {"distributed": True, "best": TOTAL, "afterwards": []}
JOB |= {"callbacks": {}, "settings": {}, "environment": {}}
JOB |= dict.fromkeys(["dies", "raises", "save_at", "mark_at", "rolls_back_at", "batch", "outer"])
JOB |= dict.fromkeys(["compiled", "streams", "copies", "no_callback", "frozen", "shards_all", "bf16"], False)


class Site:
    def __init__(self, swarm, name, size, layout="fsdp", **changes):
        self.swarm, self.name, self.ranks = swarm, name, [f"{name}-{rank}" for rank in range(size)]
        for rank, each in enumerate(self.ranks):
            job = JOB | {"site": name, "rank": rank, "size": size, "layout": layout, **changes}
            if slurm := job.pop("slurm", None):
                job["environment"] = slurm | dict.fromkeys(["SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"], str(size))
                job["environment"] |= dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(rank))
            swarm.start(each, module="tests.integrations.lightning_rank", **job)

    @functools.cached_property
    def reports(self):
        return self.swarm.reports(*self.ranks)

    def __getitem__(self, key):
        """What all ranks say."""
        assert key == "error" or not any(errors := [each.get("error") for each in self.reports]), errors
        assert all(each[key] == self.reports[0][key] for each in self.reports), [each[key] for each in self.reports]
        return self.reports[0][key]

    @property
    def batches(self):
        return {step: {row for each in self.reports for row in each["seen"][step]} for step in self.reports[0]["seen"]}

    def send(self, number):
        for pid in [int((self.swarm.folder / f"{each}.pid").read_text()) for each in self.ranks]:
            os.kill(pid, number)


def assert_close(one, other):
    """Another layout sums the gradients in another order."""
    torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-5)


def assert_one_model(*sites, step=TOTAL):
    """The last validation is of it, too."""
    for each in sites:
        assert (each["step"], each["weights"]) == (step, sites[0]["weights"])
        assert math.isclose(each["validated"][str(step)], each["loss"], rel_tol=1e-5)


def assert_resumes(whole, name, size, layout="fsdp", **changes):
    """Alone, it ends as the unbroken run did."""
    site = Site(whole.swarm, name, size, layout, **{"resume": f"{whole.name}.ckpt", "init": 1, "seed": None, **changes})
    assert_close(site["weights"], whole["weights"])
    assert site.batches == {step: rows for step, rows in whole.batches.items() if int(step) >= SAVED}
    assert site["rates"].items() <= whole["rates"].items()
    return site


def briefly(swarm):
    """Both kinds of checkpoint, from the middle of a pass and with a fragment in flight, at other sizes."""
    whole = Site(swarm, "a", 2, save_at=SAVED, options=STREAMING, seed=None)
    assert_one_model(whole)
    assert_resumes(whole, "b", 3, options=STREAMING, distributed=False, save_at=SAVED + 2)
    last = Site(swarm, "c", 1, resume="b.ckpt", options=STREAMING, seed=None)
    assert_close(last["weights"], whole["weights"])


def resume(swarm, **changes):
    """At other sizes and layouts, and from a checkpoint that a trainer has only loaded and saved again."""
    whole = Site(swarm, "a", 2, save_at=SAVED, seed=None, **changes)
    assert_one_model(whole)
    assert assert_resumes(whole, "same", 2, **changes)["weights"] == whole["weights"]
    layouts = [(1, "fsdp"), (3, "fsdp"), (4, "hsdp"), (2, "tp"), (4, "fsdp+tp")]
    for size, layout in layouts + [(1, "ddp"), (2, "ddp")] * (not changes["distributed"]):
        assert_resumes(whole, f"{layout}{size}", size, layout, **changes)
    for distributed in (True, False):
        name, job = f"copy-{distributed}", changes | {"distributed": distributed}
        assert_resumes(whole, name, 3, copies=True, **job)
        assert_resumes(whole, f"from-{name}", 2, resume=f"{name}.ckpt", **changes)


def resume_unspread(swarm):
    """The first rank has all the state of an outer optimizer that isn't elementwise."""
    for name, distributed in [("a", True), ("b", False)]:
        whole = Site(swarm, name, 2, save_at=SAVED, seed=None, outer="Adafactor", distributed=distributed)
        assert_one_model(whole)
        assert_resumes(whole, f"{name}-copy", 3, outer="Adafactor", copies=True)
        assert_resumes(whole, f"{name}-on", 1, outer="Adafactor", resume=f"{name}-copy.ckpt")


def go_on(swarm):
    """By a second `fit`, and from checkpoints that are saved after one, DDP's too, also with other fragments."""
    assert Site(swarm, "again", 2, afterwards=["fit"], seed=None)["again"] == [24, 7]
    for name, layout, distributed in [("a", "fsdp", True), ("b", "fsdp", False), ("c", "ddp", False)]:
        first = Site(swarm, name, 2, layout, afterwards=["save"], distributed=distributed, seed=None)
        assert first["step"] == TOTAL
        assert Site(swarm, f"{name}-over", 3, resume=f"{name}.ckpt", init=1, seed=None)["weights"] == first["weights"]
    for number, options in enumerate([{}, STREAMING]):
        job = {"settings": {"max_epochs": 4}, "options": options, "seed": None}
        longer = [Site(swarm, f"{each}-{number}", 2, resume=f"{each}.ckpt", **job) for each in "abc"]
        for each in longer:
            assert (each["step"], each["samples"]) == (24, BATCH * 24)
            assert_close(each["weights"], longer[-1]["weights"])


def adopt(swarm):
    """From a checkpoint without the callback, and from one whose passes were of another length."""
    assert Site(swarm, "plain", 2, no_callback=True, save_at=SAVED)["step"] == TOTAL
    assert_one_model(Site(swarm, "a", 3, resume="plain.ckpt", save_at=SAVED + 2, seed=None, batch=4))
    for size in (1, 2, 4):
        job = {"resume": "a.ckpt", "seed": None, "batch": 4, "settings": {"max_steps": TOTAL, "max_epochs": -1}}
        site = Site(swarm, f"b{size}", size, **job)
        assert (site["step"], site["round"]) == (TOTAL, [1, size * 4 * 1])
        assert list(site["rates"]) == list(map(str, range(SAVED + 2, TOTAL)))


def rolled_back(swarm, **changes):
    """The checkpoint is from the step at which that has emptied the optimizer's state."""
    with closed_seed(swarm.folder / "seed") as seed:
        whole = Site(swarm, "a", 2, seed=seed, rolls_back_at=6, save_at=4, **changes)
        assert_one_model(whole)
    assert [len(whole.reports[0]["seen"][step]) for step in "345"] == [6, 12, 12]
    resumed = Site(swarm, "b", 3, resume="a.ckpt", seed=None)
    assert_one_model(resumed)
    assert list(resumed["rates"]) == list(map(str, range(4, TOTAL)))


def together(swarm, layouts, **changes):
    """The last one joins late. Ranks that are tensor parallel have one batch, which counts once."""
    *early, late = layouts
    names = "abc"[: len(early)]
    founders = {"company": names, "hold_at": SAVED, "gate": "late.stepped", **changes}
    sites = [Site(swarm, name, *each, init=ord(name), **founders) for name, each in zip(names, early, strict=True)]
    swarm.wait_for(*(f"{name}.held" for name in names))
    sites.append(Site(swarm, "late", *late, **changes))
    assert_one_model(*sites)
    for site in sites:
        assert {len(rows) for rows in site.batches.values()} == {BATCH}
        assert site["rates"].items() <= sites[0]["rates"].items()
        assert site["round"] == [len(sites), len(sites) * BATCH * 2] or changes.get("options")
    assert len({frozenset(each.batches[str(TOTAL - 1)]) for each in sites}) == len(sites)


def best(swarm, afterwards=("best", "save"), **changes):
    """One site's best checkpoint is from step 6, and it gains more than the other's."""

    def start(name, size, step):
        saver = {"ModelCheckpoint": {"monitor": "score", "save_last": True}}
        return Site(swarm, name, size, company="ab", best=step, callbacks=saver, afterwards=afterwards, **changes)

    sites = start("a", 2, 6), start("b", 3, 12)
    assert_one_model(*sites)
    assert [Path(each["best"]).name for each in sites] == ["epoch=0-step=6.ckpt", "best-of-run.ckpt"]
    own, taken = (each["loaded"] if afterwards else values_of(torch.load(each["best"])["state_dict"]) for each in sites)
    assert own == taken != sites[0]["weights"]


def in_16_bits(swarm, **changes):
    """Both go on from a checkpoint of one of them."""
    assert Site(swarm, "first", 2, save_at=SAVED, seed=None, **changes)["step"] == TOTAL
    a, b = (
        Site(swarm, name, size, company="ab", resume="first.ckpt", **changes) for name, size in [("a", 1), ("b", 3)]
    )
    assert (a["weights"], a["round"]) == (b["weights"], [2, 2 * BATCH * 2])


def converged(swarm):
    stopper = {"EarlyStopping": {"monitor": "score", "patience": 1}}
    job = {"company": "ab", "callbacks": stopper, "settings": {"max_epochs": 6}}
    sites = Site(swarm, "a", 2, best=6, **job), Site(swarm, "b", 2, "tp", best=99, **job)
    assert_one_model(*sites, step=16)


def failure(swarm, rank, how):
    """The other site trains on, and doesn't wait out its patience."""
    options = {"timeout_waiting_for_peers": 10_000}
    lost = Site(swarm, "a", 3, company="ab", options=options, **{how: [rank, 6]})
    assert_one_model(other := Site(swarm, "b", 2, company="ab", options=options))
    assert other["round"] == [1, BATCH * 2]
    left = [each for number, each in enumerate(lost.ranks) if number != rank or how == "raises"]
    assert all(each["error"] for each in swarm.reports(*left))


def start_waiting(swarm, size, layout, **changes):
    """It ends its first epoch, and nobody comes to average with."""
    site = Site(swarm, "a", size, layout, mark_at=3, options=WAITING, **changes)
    swarm.wait_for("a.marked")
    time.sleep(2)  # for the rest of that step
    return site


def assert_resumes_wait(swarm, checkpoint, layout):
    """No step is lost. The round that was broken off comes after one more."""
    resumed = Site(swarm, "resumed", 2, layout, resume=str(checkpoint), init=1, seed=None)
    assert list(resumed["rates"]) == list(map(str, range(4, TOTAL)))
    assert_one_model(resumed)
    assert resumed["samples"] == BATCH * (TOTAL + 1)


def terminated(swarm, size=2, layout="fsdp", **changes):
    site = start_waiting(swarm, size, layout, callbacks=SAVES_AT_LAST, **changes)
    site.send(signal.SIGTERM)
    assert (site["error"], site.reports[0]["step"]) == ("SIGTERMException: ", 4)
    (checkpoint,) = (swarm.folder / "a").rglob("*.ckpt")
    assert_resumes_wait(swarm, checkpoint, layout)


def terminated_at_work(swarm):
    site = Site(swarm, "a", 3, hold_at=SAVED - 1, gate="go", callbacks=SAVES_AT_LAST, options=STREAMING, seed=None)
    whole = Site(swarm, "whole", 2, options=STREAMING, seed=None)
    swarm.wait_for("a.held")
    site.send(signal.SIGTERM)
    (swarm.folder / "go").touch()
    assert site["error"] == "SIGTERMException: "
    (checkpoint,) = (swarm.folder / "a").rglob(f"*step={SAVED}.ckpt")
    assert_resumes(whole, "b", 2, resume=str(checkpoint), options=STREAMING)


def requeued(swarm, **changes):
    """Under Slurm, SIGUSR1 makes Lightning save and then call `scontrol`."""
    (scontrol := swarm.folder / "scontrol").write_text(f"#!/bin/sh\ntouch '{swarm.folder}/requeued'\n")
    scontrol.chmod(0o755)
    slurm = {"PATH": f"{swarm.folder}:{os.defpath}", "SLURM_JOB_ID": "1", "SLURM_JOB_NAME": "job", "SLURM_NODEID": "0"}
    (site := start_waiting(swarm, 2, "fsdp", slurm=slurm, **changes)).send(signal.SIGUSR1)
    swarm.wait_for("requeued")
    assert_one_model(site, Site(swarm, "b", 1, options=WAITING))  # until it is killed, it goes on
    assert_resumes_wait(swarm, swarm.folder / "a" / "hpc_ckpt_1.ckpt", "fsdp")


def refused(swarm):
    said = Site(swarm, "first", 1, "fsdp1")["error"]
    assert re.search("ValueError: .* with FSDPStrategyOnCPU. Use .*ModelParallelStrategy", said), said
    for kind in ("EMAWeightAveraging", "BackboneFinetuning"):
        said = Site(swarm, kind, 1, callbacks={kind: {}})["error"]
        assert said.startswith(f"ValueError: DiLoCoCallback doesn't work with {kind}, under ModelParallelStrategy"), (
            said
        )


def case(scenario, *arguments, **changes):
    return lambda swarm: scenario(swarm, *arguments, **changes), {}


CASES = {
    "sharded": case(briefly),
    "sharded-resume": case(resume, distributed=True),
    "sharded-resume-file": case(resume, distributed=False, options=STREAMING),
    "sharded-resume-unspread": case(resume_unspread),
    "sharded-go-on": case(go_on),
    "sharded-adopt": case(adopt),
    "sharded-rollback": case(rolled_back),
    "sharded-rollback-file": case(rolled_back, distributed=False),
    "sharded-stored": case(lambda swarm: swarm.run_alone("tests.stored.sharded_lightning")),
    "sharded-sizes": case(together, [(1, "fsdp"), (2, "ddp"), (3, "fsdp")]),
    "sharded-layouts": case(together, [(4, "hsdp"), (2, "tp"), (4, "fsdp+tp")]),
    "sharded-streaming": case(together, [(3, "fsdp"), (2, "tp")], options=STREAMING),
    "sharded-streams": case(
        together, [(2, "auto"), (2, "tp"), (4, "fsdp+tp")], streams=True, settings={"limit_train_batches": 6}
    ),
    "sharded-frozen": case(together, [(2, "fsdp"), (1, "ddp"), (3, "fsdp")], frozen=True, shards_all=True),
    "sharded-compiled": case(together, [(2, "fsdp"), (3, "fsdp")], compiled=True),
    "sharded-accumulation": case(
        together, [(2, "fsdp"), (2, "fsdp")], batch=3, settings={"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    ),
    "sharded-best-compiled": case(best, (), compiled=True, distributed=False),  # which Lightning can't load
    "sharded-best": case(best),
    "sharded-best-file": case(best, distributed=False),
    "sharded-bf16": case(in_16_bits, settings={"precision": "bf16-true"}),
    "sharded-bf16-mixed": case(in_16_bits, bf16=True, distributed=False),
    "sharded-converged": case(converged),
    **{f"sharded-rank-{rank}-{how}": case(failure, rank, how) for rank in (0, 2) for how in ("dies", "raises")},
    "sharded-sigterm": case(terminated),
    "sharded-sigterm-file": case(terminated, distributed=False),
    "sharded-sigterm-at-work": case(terminated_at_work),
    "ddp-sigterm": case(terminated, 2, "ddp"),
    "lone-sigterm": case(terminated, 1, "ddp"),
    "sharded-requeue": case(requeued),
    "sharded-requeue-file": case(requeued, distributed=False),
    "sharded-refusals": case(refused),
}

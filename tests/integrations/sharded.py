"""The trainers of `homes.py` as sharded sites, beside one of a single process. `matrix.py` runs the scenarios.

Accelerate takes an FSDP plugin or a mesh only on accelerators, so `admit_cpus` adds CPUs to those. All else is its own.
"""

import functools
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

import p2pavg
from tests.integrations import homes, ordered
from tests.integrations.homes import BEST, check_alike

STREAMING = {"num_fragments": 2, "overlap_steps": 2}
FULL = {"fsdp": True}
SHARDED = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}


def admit_cpus():
    import accelerate.state

    accelerate.Accelerator.multi_device = property(lambda it: it.num_processes > 1 and it.parallelism_config)
    kinds = accelerate.DistributedType
    accelerate.state.DistributedType = SimpleNamespace(**kinds.__members__ | {"MULTI_NEURON": kinds.MULTI_CPU})


def _run_rank(rank, ranks, rendezvous, action):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=rank, world_size=ranks)
    admit_cpus()
    action()


def on_ranks(ranks, action):
    """In forks, which have imported all that this process has. One that fails ends the others."""
    with tempfile.TemporaryDirectory() as folder:
        fork, rendezvous = multiprocessing.get_context("fork").Process, Path(folder, "rendezvous")
        processes = [fork(target=_run_rank, args=(rank, ranks, rendezvous, action)) for rank in range(ranks)]
        for each in processes:
            each.start()
        while not any(each.exitcode for each in processes) and (live := [it for it in processes if it.is_alive()]):
            multiprocessing.connection.wait([each.sentinel for each in live])
        statuses = [each.exitcode for each in processes]
        for each in processes:
            each.kill()
            each.join()
    if any(statuses):
        sys.exit(f"the ranks have ended with {statuses}")


def _obey_orders(folder):
    importlib.reload(ordered)  # which reads its rank
    ordered.main("transformers", folder, "check_sharded")


def main(text, folder=None):
    """With a job, or with a framework and a folder."""
    if folder:
        on_ranks(2, lambda: _obey_orders(folder))
    else:
        on_ranks(json.loads(text)["forks"], lambda: homes.main(text))


def site(size, arguments=None, **job):
    return {"module": "tests.integrations.sharded", "forks": size, "arguments": arguments or {}, **job}


def start(swarm, name, job, arguments, **more):
    homes.start(
        swarm,
        name,
        **{
            "kind": "llama",
            "rows": 48,
            "part_values": 600,
            **job,
            **more,
            "arguments": job.get("arguments", {}) | arguments,
        },
    )


def check_quiet(reports):
    """But for a joiner's word that it takes the run's values, and a pull's that one of its donors has left."""
    said = [each for report in reports for each in report["said"] if not re.search("the run's|^Downloading", each)]
    assert not said, said


def beside_one(swarm, job, *, late, winner="b", base=None, **both):
    """The site is b. It founds the run or joins late, evaluates, and ends with its own best checkpoint or a's."""
    homes.save_base(swarm.folder / "base", **base or {})
    arguments = BEST | {"max_steps": 14, "load_best_model_at_end": bool(winner)}
    jobs = {name: each | both | {"scores": {"9": -99 * (name == winner)}} for name, each in (("a", {}), ("b", job))}
    (first, second), pulls = "ab" if late else "ba", not both.get("is_coarse")
    start(swarm, first, jobs[first], arguments, peers=1, waits_at=5, waits_for=f"{second}.stepped", pulls=pulls)
    swarm.wait_for(f"{first}.held")
    start(swarm, second, jobs[second], arguments, peers=1)
    check_alike(swarm.reports(second))
    check_alike(reports := swarm.reports(first, second), 14)
    check_quiet(reports)
    alone, sharded = swarm.reports("a")[0], swarm.reports("b")[0]
    assert alone["saved"]["14"] == sharded["saved"]["14"]
    assert sharded["samples"] == len(sharded["rates"]) * homes.BATCH * job.get("replicas", job["forks"])
    assert not pulls or reports[0]["pulled"]
    if winner:
        assert {each["best"] for each in reports} == {9}
        assert alone["weights"] == (sharded if winner == "b" else alone)["saved"]["9"] != alone["saved"]["14"]


def converged(swarm, job):
    """A plateau cuts the rate, and then the site's evaluation stops both."""
    homes.save_base(swarm.folder / "base")
    arguments = BEST | {"max_steps": 40, "lr_scheduler_type": "reduce_lr_on_plateau"}
    arguments["lr_scheduler_kwargs"] = {"patience": 1, "factor": 0.5}
    start(swarm, "a", {}, arguments)
    start(swarm, "b", job, arguments, scores={"else": 0}, patience=4)
    check_alike(reports := swarm.reports("a", "b"), 16)
    assert [reports[0]["rates"][step] for step in ("11", "12")] == [0.02, 0.01]


def best_of_the_dying(swarm, job):
    """The site has taken a part of a's best checkpoint when a dies."""
    homes.save_base(swarm.folder / "base")
    start(swarm, "a", {}, BEST | {"max_steps": 8}, scores={"6": -99}, dies_in="model 1")
    start(swarm, "b", job, BEST | {"max_steps": 8})
    check_alike(reports := swarm.reports("b"), 8)
    assert (reports[0]["weights"], reports[0]["best"]) == (reports[0]["saved"]["8"], 8)
    assert homes.has_said(reports[0], "all keep the run's final model")


def preempted(swarm, job):
    """The site gets SIGTERM as it begins to wait for a, which goes on only once the site's checkpoint is whole."""
    homes.save_base(swarm.folder / "base")
    arguments = {"max_steps": 16, "enable_jit_checkpoint": True}
    start(swarm, "a", {}, arguments, waits_at=6, waits_for="b/checkpoint-8/trainer_state.json", stops_at=8)
    start(swarm, "b", job, arguments, signal_at=7)
    check_alike(swarm.reports("a", "b"), 8)
    for name in "ab":
        (swarm.folder / f"{name}.stepped").unlink()
    start(swarm, "a", {}, arguments, resumes=True)
    start(swarm, "b", job, arguments, resumes=True)
    check_alike(swarm.reports("a", "b"), 16)


def own_handler(swarm, job):
    """The script saves from a signal's handler while the site waits for a, before the Trainer counts the step."""
    homes.save_base(swarm.folder / "base")
    start(swarm, "a", {}, {"max_steps": 12}, waits_at=6, waits_for="b/checkpoint-7/trainer_state.json")
    start(swarm, "b", job, {"max_steps": 12}, signal_at=7)
    check_alike(swarm.reports("a", "b"), 12)
    with p2pavg.DHT([]) as dht:
        start(swarm, "b", job, {"max_steps": 12}, resumes=True, peers=1, seed=str(dht.get_visible_maddrs()[0]))
        check_alike(reports := swarm.reports("b"), 12)
    check_quiet(reports)
    assert list(reports[0]["rates"]) == ["8", "9", "10", "11"]


def recut(swarm, job, options):
    """A finished site's state goes on in other fragments: under FSDP2, and in one process from the same model."""
    homes.save_base(swarm.folder / "base")
    arguments, both = {"max_steps": 8, "save_strategy": "steps"}, {"peers": 1, "repeats": True}
    start(swarm, "a", job, arguments, **both)
    swarm.reports("a")
    folder, ends = shutil.copytree(swarm.folder / "a" / "checkpoint-8", swarm.folder / "moved"), []
    swarm.job["options"] = options
    for each, unfit, rows in ((job, "optimizer.bin", 16 * 2), ({}, "pytorch_model_fsdp.bin", 8 * 2 + 8)):
        (folder / unfit).unlink()
        with p2pavg.DHT([]) as dht:
            seed = str(dht.get_visible_maddrs()[0])
            start(swarm, "a", each, arguments | {"max_steps": 16}, resumes=str(folder), seed=seed, **both)
            check_alike(reports := swarm.reports("a"), 16)
        check_quiet(reports)
        assert reports[0]["samples"] == rows * homes.BATCH
        ends.append(reports[0]["values"])
    torch.testing.assert_close(*ends, rtol=0, atol=1e-4)


def refused(swarm, job, words):
    homes.save_base(swarm.folder / "base")
    start(swarm, "a", job, BEST, peers=1)
    assert all(words in each["error"] for each in swarm.reports("a")), swarm.reports("a")


def resume(swarm, job, sizes, **both):
    """From a copy of the folder, with a fragment in flight. Other sizes need rows that are all alike, and round."""
    homes.save_base(swarm.folder / "base")
    arguments = {"max_steps": 12, "save_strategy": "steps", "save_steps": 5}
    both |= {"peers": 1, "repeats": sizes != [job["forks"]]}
    start(swarm, "a", job, arguments, **both)
    unbroken = swarm.reports("a")
    moved = shutil.copytree(swarm.folder / "a" / "checkpoint-5", swarm.folder / "moved")
    for size in sizes:
        with p2pavg.DHT([]) as dht:
            seed = str(dht.get_visible_maddrs()[0])
            start(swarm, "a", job | {"forks": size}, arguments, resumes=str(moved), seed=seed, **both)
            check_alike(reports := swarm.reports("a"), 12)
        assert [(len(each["rates"]), each["said"]) for each in reports] == [(7, [])] * size, reports
        if size == job["forks"]:
            check_alike([*unbroken, *reports])
        else:
            torch.testing.assert_close(reports[0]["values"], unbroken[0]["values"], rtol=0, atol=1e-4)


def loaded(size, **layout):
    """Sharded by `from_pretrained`."""
    return site(size, {"save_only_model": True}, distributed=layout, replicas=size // layout.get("tp_size", 1))


def with_config(arguments, **config):
    return arguments | {"fsdp_config": arguments.get("fsdp_config", {}) | config}


def _case(scenario, job, streaming=False, **options):
    return functools.partial(scenario, job=job, **options), {"options": STREAMING} if streaming else {}


CASES = {
    "fsdp-full": _case(beside_one, site(2, FULL), late=True),
    "fsdp-sharded": _case(beside_one, site(3, SHARDED), late=False, winner="a", streaming=True),
    "fsdp-of-one": _case(beside_one, site(1, FULL), late=False, winner="a"),
    "fsdp-lean": _case(
        beside_one,
        site(
            2,
            with_config(
                SHARDED, activation_checkpointing=True, cpu_ram_efficient_loading=True, reshard_after_forward=False
            ),
        ),
        late=False,
    ),
    "fsdp-lora": _case(beside_one, site(2, FULL), late=False, kind="classifier"),
    "fsdp-lora-late": _case(beside_one, site(2, SHARDED), late=True, winner="a", kind="classifier"),
    "fsdp-lora-random": _case(beside_one, site(2, FULL), late=False, kind="adapter", base={"lacks": "o_proj"}),
    "fsdp-sft": _case(beside_one, site(2, FULL), late=True, kind="sft", moves_norm=False),
    "fsdp-dpo": _case(beside_one, site(2, FULL), late=False, kind="dpo"),
    "hsdp": _case(beside_one, site(4, SHARDED, parallelism={"dp_replicate_size": 2, "dp_shard_size": 2}), late=True),
    "fsdp-tied": _case(beside_one, site(2, FULL, evaluates_first=True), late=False, base={"tie_word_embeddings": True}),
    "fsdp-bf16": _case(
        beside_one, site(2, FULL | {"bf16": True}), late=True, base={"dtype": torch.bfloat16}, is_coarse=True
    ),
    "fsdp-compiled": _case(beside_one, site(2, FULL | {"torch_compile_backend": "eager"}), late=False, winner="a"),
    "fsdp-accumulating": _case(beside_one, site(2, FULL | {"gradient_accumulation_steps": 2}, replicas=4), late=True),
    "fsdp-orders": (lambda swarm: swarm.run_alone("tests.integrations.sharded"), {}),
    "fsdp-best-of-the-dying": _case(best_of_the_dying, site(2, FULL)),
    "fsdp-preempted": _case(preempted, site(2, SHARDED)),
    "ddp-preempted": _case(preempted, site(2)),
    "fsdp-handler": _case(own_handler, site(2, FULL)),
    "fsdp-recut": _case(recut, site(2, FULL), options={"num_fragments": 3}),
    "fsdp-recut-wider": _case(recut, site(2, FULL), options={"overlap_steps": 2}),
    "fsdp-converged": _case(converged, site(2, SHARDED)),
    "loaded-fsdp": _case(beside_one, loaded(2, fsdp_size=2), late=False, winner=None),
    "loaded-lora": _case(beside_one, loaded(2, fsdp_size=2), late=True, kind="adapter"),
    "loaded-tp": _case(beside_one, loaded(2, tp_size=2), late=True, winner=None),
    "loaded-tp-biases": _case(
        beside_one, loaded(2, tp_size=2), late=True, winner=None, base={"attention_bias": True, "num_hidden_layers": 2}
    ),
    "loaded-fsdp-tp": _case(beside_one, loaded(4, fsdp_size=2, tp_size=2), late=False, winner=None),
    "loaded-tp-first": _case(beside_one, loaded(2, tp_size=2) | {"evaluates_first": True}, late=False, winner=None),
    "loaded-best": _case(refused, loaded(2, fsdp_size=2), words="Turn load_best_model_at_end off"),
    "fsdp-resume": _case(resume, site(2, FULL), sizes=[2], streaming=True),
    "fsdp-resume-lora": _case(resume, site(2, SHARDED), sizes=[2], kind="classifier"),
    "fsdp-resize-full": _case(resume, site(2, FULL), sizes=[1, 3], streaming=True),
    "fsdp-resize-sharded": _case(resume, site(2, SHARDED), sizes=[1, 3], streaming=True),
}

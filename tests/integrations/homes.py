"""Transformers' trainers that differ, as two homes do, and have to end with one model. `matrix.py` runs the scenarios.

Each peer is this module's `main`, with a job. Epochs have 4 steps.
"""

import json
import logging
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import p2pavg
from tests.integrations.trainers import digest, wait_for
from tests.stored import values_of

BATCH = 2
BEST = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "save_strategy": "steps"}
BEST |= {"metric_for_best_model": "score", "greater_is_better": False, "load_best_model_at_end": True}
USUAL = {"kind": "net", "rows": 16, "arguments": {}, "scores": {}, "base_score": 0, "patience": None, "alpha": 8}
USUAL |= dict.fromkeys(["stops_at", "raises_at", "dies_at", "waits_at", "waits_for", "resumes", "has_scheduler"])
USUAL |= {"overflows": 0, "pulls": False, "streams": False, "dies_loading": False}
USUAL |= {"is_coarse": False, "evaluates_first": False, "moves_norm": True, "repeats": False}
USUAL |= dict.fromkeys(["distributed", "parallelism", "part_values", "dies_in", "signal_at"])
TOKENS = torch.arange(1, 7).unsqueeze(0)


class Net(torch.nn.Module):
    """With statistics, a counter, and a frozen tensor that moves."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
        self.mean = torch.nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x, labels):
        if self.training:
            self.mean.data.lerp_(x.mean(0), 0.1)
        output = self.layers(x - self.mean).squeeze(1)
        return {"loss": (output - labels).square().mean(), "output": output}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def make_tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(16)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="15")


def save_base(folder, dtype=torch.float32, lacks=None, **more):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, pad_token_id=0, eos_token_id=15, **sizes | more)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    kept = {name: each for name, each in model.state_dict().items() if lacks not in name.split(".")}
    model.save_pretrained(folder, state_dict=kept)


def make_trainer(job, settings, **given):
    import accelerate
    import peft
    import transformers

    base, numbers = Path(job.folder, "base"), torch.Generator().manual_seed(ord(job.name[0]))
    tokens = torch.randint(1, 15, (job.rows, 6), generator=numbers)
    tokens = tokens[:1].expand_as(tokens) if job.repeats else tokens
    if job.parallelism:
        settings["parallelism_config"] = accelerate.ParallelismConfig(**job.parallelism)
    if job.kind in ("sft", "dpo"):
        import datasets
        import trl

        texts = [" ".join(map(str, each)) for each in tokens.tolist()]
        rows = [
            {"text": each} if job.kind == "sft" else {"prompt": "1", "chosen": f" {each}", "rejected": " 2"}
            for each in texts
        ]
        data = datasets.Dataset.from_list(rows)
        kind, config = (trl.SFTTrainer, trl.SFTConfig) if job.kind == "sft" else (trl.DPOTrainer, trl.DPOConfig)
        score = given.pop("compute_metrics")
        given |= {"processing_class": make_tokenizer(), "train_dataset": data, "eval_dataset": data}
        lora = peft.LoraConfig(task_type="CAUSAL_LM") if job.kind == "dpo" else None
        trainer = kind(str(base), args=config(**settings, bf16=False), peft_config=lora, **given)
        evaluate = trainer.evaluate
        trainer.evaluate = lambda **options: evaluate(**options) | {"eval_score": score(None)["score"]}
        if job.kind == "sft" and job.moves_norm:  # with a frozen tensor that moves
            norm = trainer.model.model.norm.requires_grad_(False)
            norm.register_forward_pre_hook(lambda it, _: (it.weight.data.add_(0.01 * it.training), None)[1])
        return trainer
    if job.kind == "classifier":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", lora_alpha=job.alpha))
        data = [{"input_ids": each, "labels": int(each[0] % 2)} for each in tokens]
    elif job.kind in ("llama", "adapter"):
        model = transformers.AutoModelForCausalLM.from_pretrained(base, distributed_config=job.distributed)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if job.kind == "adapter" else model
        data = [{"input_ids": each, "labels": each} for each in tokens]
    else:
        model, data = Net(), [{"x": each, "labels": each.sum()} for each in torch.randn(job.rows, 4, generator=numbers)]
    if job.has_scheduler:
        optimizer = torch.optim.AdamW(model.parameters())
        given["optimizers"] = optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 0, job.rows // BATCH)
    arguments = transformers.TrainingArguments(**settings)
    rows = Stream(data) if job.streams else data
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=data[:4], **given)


def pull_and_load(job):
    import peft
    import transformers

    from p2pavg import cli

    folder = Path(job.folder, f"pulled by {os.getpid()}")
    assert cli.main(["pull", "--run-id=run", f"--initial-peers={job.seed}", f"{folder}/"]) == 0
    if job.kind in ("sft", "llama"):
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    if job.kind == "classifier":
        return peft.AutoPeftModelForSequenceClassification.from_pretrained(folder)
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def train(job, report):
    import transformers

    from p2pavg.integrations import best
    from p2pavg.integrations.transformers import DiLoCoCallback

    folder, rates, saved = Path(job.folder), report["rates"], report["saved"]

    def weights():
        values = values_of(trainer.model.state_dict()).values()
        return digest(torch.tensor(each, dtype=torch.bfloat16 if job.is_coarse else None) for each in values)

    class Witness(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            (folder / f"{job.name}.{'stepped' if rates else 'joined'}").touch()
            if len(rates) == 1:  # steps take so little that a run might end without a peer
                wait_for(lambda: all((folder / f"{each}.stepped").exists() for each in job.company), "the others")
            if state.global_step == job.waits_at:
                (folder / f"{job.name}.held").touch()
                wait_for((folder / job.waits_for).exists, job.waits_for)
            rates[state.global_step] = optimizer.param_groups[0]["lr"]

        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == job.signal_at and args.enable_jit_checkpoint:
                os.kill(os.getpid(), signal.SIGTERM)
            elif state.global_step == job.signal_at:
                signal.signal(signal.SIGALRM, lambda *_: trainer._save_checkpoint(trainer.model, None))
                signal.alarm(3)

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == job.stops_at
            control.should_save |= state.global_step == job.stops_at
            if state.global_step == job.raises_at:
                raise KeyboardInterrupt
            if state.global_step == job.dies_at:
                os._exit(0)
            if job.pulls and state.global_step == state.max_steps:
                with torch.no_grad():
                    outputs = [each.eval()(TOKENS).logits for each in (pull_and_load(job), trainer.model)]
                report["pulled"] = torch.allclose(*outputs, atol=1e-6) if job.distributed else torch.equal(*outputs)

        def on_save(self, args, state, control, **_):
            saved[state.global_step] = weights()

    def score(_):
        """By default it falls with each step."""
        step = trainer.state.global_step
        return {"score": job.base_score + job.scores.get(str(step), job.scores.get("else", -step))}

    options = {"run_id": "run", "num_inner_steps": 4, "matchmaking_time": 0.1, **job.options}
    callbacks = [diloco := DiLoCoCallback(dht=lambda: p2pavg.DHT(job.seed, name=job.name), **options), Witness]
    callbacks += [transformers.EarlyStoppingCallback(job.patience)] if job.patience else []
    settings = {"output_dir": str(folder / job.name), "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": BATCH, "learning_rate": 0.02, "num_train_epochs": 1}
    settings |= {"warmup_steps": 0.2, "report_to": [], **job.arguments}
    trainer = make_trainer(job, settings, callbacks=callbacks, compute_metrics=score)
    trainer.remove_callback(transformers.PrinterCallback)
    if job.dies_loading:
        trainer._load_best_model = lambda: os._exit(0)
    if job.dies_in:
        take = best._Meeting._take
        best._Meeting._take = lambda it, phase, *rest, **more: (
            os._exit(0) if phase == job.dies_in else take(it, phase, *rest, **more)
        )
    best.PART_VALUES = job.part_values or best.PART_VALUES
    if job.overflows:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # fp16=True makes one only on a GPU
        trainer.model.layers[0].weight.register_hook(lambda it: it / (trainer.state.global_step >= job.overflows))
    if job.evaluates_first:
        trainer.evaluate()
    try:
        trainer.train(job.resumes)
    except (KeyboardInterrupt, ValueError, p2pavg.P2PAvgError) as error:
        report |= {
            "error": f"{type(error).__name__}: {error}",
            "is_alive": bool(diloco.optimizer and diloco.optimizer.is_alive()),
        }
        return
    state, ledger = trainer.state, diloco.optimizer.ledger
    report |= {"step": state.global_step, "weights": weights(), "samples": ledger.get(job.name)}
    report |= {"best": state.best_global_step, "passes": state.epoch}
    if job.repeats:
        report["values"] = values_of(trainer.model.state_dict())
    if trainer.args.load_best_model_at_end and state.best_model_checkpoint:
        trainer._load_best_model()
        assert weights() == report["weights"]


def main(text):
    job, report = SimpleNamespace(**USUAL | json.loads(text)), {"rates": {}, "saved": {}, "said": [], "error": None}
    torch.set_num_threads(1)
    torch.manual_seed(ord(job.name[0]))
    (handler := logging.Handler(logging.WARNING)).emit = lambda record: report["said"].append(record.getMessage())
    logging.getLogger("p2pavg").addHandler(handler)
    train(job, report)
    Path(job.folder, f"{job.name}.{os.environ.get('RANK', '0')}.json").write_text(json.dumps(report))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def start(swarm, name, peers=2, **job):
    (swarm.folder / f"{name}.joined").unlink(missing_ok=True)
    job.setdefault("company", "ab" if peers == 2 else "")
    job.setdefault("module", "tests.integrations.homes")
    swarm.start(name, **job | {"options": swarm.job["options"] | {"expected_peers": peers}})


def pair(swarm, first, second, **both):
    """The first has stepped when the second starts. Return the reports of all their ranks."""
    for name in "ab":
        (swarm.folder / f"{name}.stepped").unlink(missing_ok=True)
    start(swarm, "a", **both | first)
    swarm.wait_for("a.stepped")
    start(swarm, "b", **both | second)
    return swarm.reports("a", "b")


def check_alike(reports, step=None):
    assert [each["error"] for each in reports] == [None] * len(reports), reports
    assert len({(each["step"], each["weights"]) for each in reports}) == 1, reports
    assert step in (None, reports[0]["step"]), reports
    assert all(each["rates"].items() <= reports[0]["rates"].items() for each in reports), reports


def has_said(report, words):
    return any(words in each for each in report["said"])


def lengths(swarm):
    """The second has more passes, and then fewer. The finished run is resumed as it was, and then made longer."""
    rows, saves = BATCH * swarm.job["ranks"], {"save_strategy": "steps"}
    reports = pair(swarm, {"rows": 14 * rows}, {"rows": 5 * rows}, arguments=saves)
    check_alike(reports, 14)
    assert has_said(reports[swarm.job["ranks"]], "ends at step 14, so this trainer does too, and not at step 5")
    for name, count in (("b", 5), ("a", 14)):
        start(swarm, name, peers=1, rows=count * rows, arguments=saves, resumes=True)
        check_alike([*reports, *swarm.reports(name)], 14)
    longer = {"arguments": saves | {"num_train_epochs": 2}}
    check_alike(pair(swarm, {"rows": 14 * rows}, {"rows": 14 * rows}, resumes=True, **longer), 28)


def shorter(swarm):
    check_alike(pair(swarm, {"arguments": {"max_steps": 7}}, {"rows": 60}), 7)


def streams(swarm):
    """The second's is read on past its own last step, and not begun again."""
    first, second = ({"arguments": {"max_steps": steps}} for steps in (14, 5))
    check_alike(reports := pair(swarm, first, second, rows=40, streams=True), 14)
    assert reports[1]["passes"] <= 1


def own_scheduler(swarm):
    start(swarm, "a", peers=1, has_scheduler=True, waits_at=5, waits_for="go")
    swarm.wait_for("a.held")
    start(swarm, "b", peers=1, rows=30, has_scheduler=True)
    assert "ValueError: run 'run' ends at step 8, and the scheduler" in swarm.reports("b")[0]["error"]
    (swarm.folder / "go").touch()
    check_alike(swarm.reports("a"), 8)


def early_stop(swarm):
    """Only the second converges, at step 9. Its best checkpoint, of step 6, is better than the first's."""
    both = {"arguments": BEST | {"max_steps": 30}}
    reports = pair(swarm, {}, {"scores": {"6": -99}}, patience=1, **both)
    check_alike(reports, 15 if swarm.job["options"] else 12)
    first, second = reports[0], reports[swarm.job["ranks"]]
    assert (first["weights"], first["best"], second["best"]) == (second["saved"]["6"], 6, 6)
    assert first["saved"][end := str(first["step"])] == second["saved"][end] != first["weights"]
    check_alike(pair(swarm, {}, {}, resumes=True, **both), 30)


def best_again(swarm):
    """A script that resumes is run once more."""
    check_alike(reports := pair(swarm, {}, {"scores": {"6": -99}}, arguments=BEST), 8)
    for name in "ab":
        start(swarm, name, peers=1, arguments=BEST, resumes=True)
    check_alike([*reports, *swarm.reports("a", "b")], 8)


def time_limit(swarm):
    first, second = pair(swarm, {}, {"stops_at": 6}, arguments=BEST | {"max_steps": 16})
    assert (first["step"], first["best"], first["weights"]) == (16, 16, first["saved"]["16"])
    assert (second["step"], second["weights"]) == (6, second["saved"]["6"])
    assert not has_said(first, "couldn't agree")


def stop_together(swarm):
    check_alike(reports := pair(swarm, {}, {}, stops_at=6), 6)
    assert {each["saved"]["6"] for each in reports} == {reports[0]["weights"]}


def best_of_three(swarm):
    """The second evaluates on harder data, and the third joins late and has evaluated nothing."""
    both = {"kind": "classifier", "waits_at": 9, "waits_for": "c.stepped", "arguments": BEST | {"max_steps": 11}}
    save_base(swarm.folder / "base")
    start(swarm, "a", scores={"3": -12}, **both)
    start(swarm, "b", scores={"6": -20}, base_score=50, **both)
    swarm.wait_for("a.held", "b.held")
    start(swarm, "c", kind="classifier", arguments=BEST | {"max_steps": 11, "eval_delay": 99})
    check_alike(reports := swarm.reports("a", "b", "c"), 11)
    assert ({each["best"] for each in reports}, reports[0]["weights"]) == ({6}, reports[1]["saved"]["6"])


def best_in_vain(swarm, **second):
    start(swarm, "a", scores={"3": -99}, arguments=BEST)
    start(swarm, "b", **second)
    (first,) = swarm.reports("a")
    assert (first["weights"], first["best"]) == (first["saved"]["8"], 8)
    assert has_said(first, "all keep the run's final model")
    if not second:
        check_alike([first, *swarm.reports("b")])


def plateau(swarm, kind="reduce_lr_on_plateau", **options):
    arguments = BEST | {"max_steps": 24, "lr_scheduler_type": kind, "load_best_model_at_end": False}
    arguments["lr_scheduler_kwargs"] = {"patience": 1, "factor": 0.5, **options}
    both = {"arguments": arguments, "waits_at": 17, "waits_for": "c.stepped"}
    start(swarm, "a", scores={"else": 0}, **both)
    start(swarm, "b", scores={"else": 5}, **both)
    swarm.wait_for("a.held", "b.held")
    start(swarm, "c", arguments=arguments)
    check_alike(reports := swarm.reports("a", "b", "c"), 24)
    assert [reports[0]["rates"][step] for step in ("11", "12", "15")] == [0.02, 0.01, 0.01]


def overflows(swarm):
    first, second = ({"overflows": 3, "arguments": {"optim": each}} for each in ("adamw_torch", "adamw_torch_fused"))
    check_alike(reports := pair(swarm, first, second), 8)
    assert [each["samples"] for each in reports] == [5 * BATCH] * 2
    assert len(set(reports[0]["rates"].values())) > 6


def interrupted(swarm):
    first, second = pair(swarm, {}, {"raises_at": 6})
    assert (first["step"], second["error"], second["is_alive"]) == (8, "KeyboardInterrupt: ", False)


def rejoin(swarm):
    """From a checkpoint without the optimizer."""
    arguments = {"max_steps": 16, "save_only_model": True}
    start(swarm, "a", arguments=arguments, waits_at=10, waits_for="go")
    start(swarm, "b", arguments=arguments, stops_at=6)
    swarm.reports("b")
    swarm.wait_for("a.held")
    (swarm.folder / "b.stepped").unlink()
    start(swarm, "b", arguments=arguments, resumes=True)
    swarm.wait_for("b.stepped")
    (swarm.folder / "go").touch()
    check_alike(swarm.reports("a", "b"), 16)


def other_config(swarm):
    save_base(swarm.folder / "base")
    start(swarm, "a", peers=1, kind="classifier", waits_at=5, waits_for="go")
    swarm.wait_for("a.held")
    start(swarm, "b", kind="classifier", alpha=64)
    assert "lora_alpha" in swarm.reports("b")[0]["error"]
    (swarm.folder / "go").touch()
    check_alike(swarm.reports("a"), 8)


def pulled(swarm, kind):
    """On data of different lengths, and with a best checkpoint."""
    save_base(swarm.folder / "base")
    arguments = BEST | {"metric_for_best_model": "loss"}
    check_alike(reports := pair(swarm, {"rows": 20, "pulls": True}, {"rows": 6}, kind=kind, arguments=arguments), 10)
    assert reports[0]["pulled"]


def schedule_free(swarm):
    arguments = BEST | {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
    check_alike(reports := pair(swarm, {}, {"scores": {"6": -99}}, arguments=arguments), 8)
    assert reports[0]["weights"] == reports[1]["saved"]["6"]
    assert reports[0]["saved"]["8"] == reports[1]["saved"]["8"]


if __name__ == "__main__":
    main(sys.argv[1])

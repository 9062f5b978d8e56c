"""Fine-tune a Hugging Face causal language model with DiLoCo. Run one copy on each site:

    torchrun --nproc-per-node 8 causal_lm.py --data text.txt --initial-peers SEED --site 0 --checkpoint site0.pt

A site with one device needs no torchrun. Start, stop or kill any site at any time: it resumes from its checkpoint if
it has one, and then takes the others' state if they are ahead.
"""

import argparse
import contextlib
import functools
import hashlib
import logging
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

from p2pavg import DHT, DiLoCoOptimizer, Float16Compression, log_visible_maddrs

HELD_OUT_WINDOWS = 16
log = logging.getLogger("causal_lm")


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, required=True, help="a text file, of which a few passages are held out")
    parser.add_argument("--initial-peers", nargs="*")
    parser.add_argument("--host-maddrs", nargs="*")
    parser.add_argument("--site", type=int, default=0, help="a number of this site's own, which picks its batches")
    parser.add_argument("--expected-sites", type=int, help="how many the first outer step waits for")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=20, help="outer steps")
    parser.add_argument("--inner-steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--lr", type=float, default=3e-5)
    parser.add_argument("--freeze-embeddings", action="store_true", help="they then take no copies and no traffic")
    parser.add_argument("--matchmaking-time", type=float, default=15.0)
    return parser.parse_args(argv)


def load_windows(arguments):
    tokens = AutoTokenizer.from_pretrained(arguments.model)(arguments.data.read_text("utf-8"), verbose=False)
    windows = torch.tensor(tokens["input_ids"]).unfold(0, arguments.context, arguments.context)
    is_held_out = torch.arange(len(windows)) % max(len(windows) // HELD_OUT_WINDOWS, 10) == 0
    return windows[~is_held_out], windows[is_held_out]


@torch.no_grad()
def evaluate(model, windows):
    model.eval()
    losses = [model(window, labels=window).loss for window in windows.to(model.device).split(1)]
    model.train()
    return float(torch.stack(losses).mean())


def save(path, model, optimizer):
    """A kill in the middle of a save leaves the last checkpoint as it was."""
    with optimizer.tracker.pause_updates():
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, unfinished := f"{path}.tmp")
    Path(unfinished).replace(path)


def make_optimizer(arguments, model, dht, ranks):
    steps = arguments.epochs * arguments.inner_steps
    return DiLoCoOptimizer(
        dht=dht,
        run_id="causal-lm",
        params=model.parameters(),
        batch_size=arguments.batch_size * ranks,
        num_inner_steps=arguments.inner_steps,
        inner_optimizer=functools.partial(torch.optim.AdamW, lr=arguments.lr),
        outer_optimizer=functools.partial(torch.optim.SGD, lr=0.7, momentum=0.9, nesterov=True),
        scheduler=lambda inner: get_cosine_schedule_with_warmup(inner, steps // 20, steps),
        grad_compression=Float16Compression(),
        matchmaking_time=arguments.matchmaking_time,
        expected_peers=arguments.expected_sites,
        process_group=dist.group.WORLD if ranks > 1 else None,
    )


def train(arguments, device="cpu"):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    windows, held_out = load_windows(arguments)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device).train()
    model.get_input_embeddings().requires_grad_(not arguments.freeze_embeddings)
    forward = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    with contextlib.ExitStack() as stack:
        dht = None
        if rank == 0:
            log.info("held-out loss of %s: %.4f", arguments.model, evaluate(model, held_out))
            dht = DHT(arguments.initial_peers, host_maddrs=arguments.host_maddrs, name=f"site-{arguments.site}")
            log_visible_maddrs(stack.enter_context(dht).get_visible_maddrs())
        optimizer = stack.enter_context(make_optimizer(arguments, model, dht, ranks))
        if arguments.checkpoint and arguments.checkpoint.exists():
            saved = torch.load(arguments.checkpoint, map_location="cpu", weights_only=True)
            model.load_state_dict(saved.pop("model"))
            optimizer.load_state_dict(saved.pop("optimizer"))
            log.info("resumed at epoch %d", optimizer.local_epoch)
        optimizer.load_state_from_peers()

        while (epoch := optimizer.local_epoch) < arguments.epochs:
            # Batches and dropout follow from the run's position, so a resume repeats them.
            torch.manual_seed(hash((arguments.site, rank, optimizer.scheduler.last_epoch)))
            batch = windows[torch.randint(len(windows), (arguments.batch_size,))].to(device)
            forward(batch, labels=batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if optimizer.local_epoch != epoch and rank == 0 and arguments.checkpoint:
                save(arguments.checkpoint, model, optimizer)

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy())
    if rank == 0:
        log.info("final held-out loss: %.4f, sha256 %s", evaluate(model, held_out), digest.hexdigest())
    return digest.hexdigest()


def main():
    arguments, device = parse_arguments(), "cpu"
    logging.basicConfig(format="%(asctime)s %(message)s")
    for name in ("p2pavg", log.name):
        logging.getLogger(name).setLevel(logging.INFO)
    if torch.cuda.is_available():
        torch.cuda.set_device(device := f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
    if "RANK" in os.environ:
        dist.init_process_group()
    train(arguments, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

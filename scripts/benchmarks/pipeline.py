"""The time of a round whose tensors are on a GPU, beside the fallback through copies, and beside tensors on the host.

    scripts/benchmark pipeline

The other peer is a process on loopback with its tensors in host memory, and frames are sealed as between two machines.
A busy GPU multiplies large matrices on another stream all the while. Figures are the median round, in ms.
"""

import argparse
import contextlib
import os
import statistics
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

import p2pavg
from p2pavg.optim.site.tensors import fast_digest
from scripts.rig.arguments import make_parser
from scripts.rig.checks import require
from scripts.rig.processes import Process

CODECS = (p2pavg.NoCompression(), p2pavg.Float16Compression(), p2pavg.Blockwise4BitQuantization())
WARM_UP_ROUNDS = 2
MATRIX_ROWS = 4096

Results = list[tuple[float, bytes]]


@contextlib.contextmanager
def multiplying(device: str) -> Iterator[None]:
    def multiply() -> None:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            matrix = torch.randn(MATRIX_ROWS, MATRIX_ROWS, device=device, dtype=torch.bfloat16)
            while not stop.is_set():
                for _ in range(100):
                    matrix @ matrix
                stream.synchronize()

    stop, thread = threading.Event(), threading.Thread(target=multiply)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def time_rounds(dht: p2pavg.DHT, values: torch.Tensor, name: str, repeats: int) -> Results:
    results = []
    for codec in CODECS:
        tensor = values.clone()
        options = {"prefix": f"{name} {codec}", "compression": codec, "expected_peers": 2, "min_matchmaking_time": 1}
        with p2pavg.DecentralizedAverager([tensor], dht, **options) as averager:
            seconds = []
            for _ in range(WARM_UP_ROUNDS + repeats):
                began = time.perf_counter()
                averager.step()
                seconds.append(time.perf_counter() - began)
        results.append((statistics.median(seconds[WARM_UP_ROUNDS:]), fast_digest([tensor])))
    return results


def run_peer(pipe: Connection, address: str | None, device: str, library: str, arguments: argparse.Namespace) -> None:
    os.environ["P2PAVG_CUDA"] = library
    torch.set_num_threads(1)
    torch.manual_seed(bool(address))
    tensor = torch.randn(arguments.mib << 18).to(device)
    with p2pavg.DHT(address, same_host_lanes=False) as dht:
        pipe.send(str(dht.get_visible_maddrs()[0]))
        while state := pipe.recv():
            with multiplying(device) if state == "busy" and tensor.is_cuda else contextlib.nullcontext():
                pipe.send(time_rounds(dht, tensor, state, arguments.repeats))


def main() -> None:
    parser = make_parser("benchmark pipeline", __doc__)
    parser.add_argument("--mib", type=int, default=256, help="size of the fp32 tensor (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"| {arguments.mib} MiB | {' | '.join(type(each).__name__ for each in CODECS)} |\n" + "|---" * 4 + "|")
    for name, device, library in (("host", "cpu", "OFF"), ("GPU", "cuda", "ON"), ("GPU through copies", "cuda", "OFF")):
        with (
            Process("the peer", run_peer, None, device, library, arguments) as peer,
            Process("its partner", run_peer, peer.hear(), "cpu", "OFF", arguments) as partner,
        ):
            partner.hear()
            for state in ("idle", "busy") if device == "cuda" else ("idle",):
                for each in (peer, partner):
                    each.pipe.send(state)
                (seconds, digests), (_, theirs) = (zip(*each.hear(), strict=True) for each in (peer, partner))
                require(digests == theirs, f"{name}, {state}: the peers' tensors differ")
                print(f"| {name}, {state} | {' | '.join(f'{1e3 * each:.0f}' for each in seconds)} |", flush=True)


if __name__ == "__main__":
    main()

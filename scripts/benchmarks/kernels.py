"""Times the fused kernels beside the same steps in torch, one thread each, and checks that both give the same values.

Run it as `scripts/benchmark kernels`. Figures are medians, in GB/s of the tensor's own bytes.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

import p2pavg
from p2pavg.allreduce.tensors.payload import make_payload
from scripts.rig.arguments import make_parser

BLOCK = 1024
WEIGHTS = [1.0, 2.0, 3.0, 2.0]
ONE = 0x3F800000  # the bits of 1 in fp32
WANTED_SPEEDUP = 4.0

Encoded = tuple[torch.Tensor, ...]
Step = Callable[[], object]


@dataclass
class TorchCodec:
    """A codec in torch operations, in place wherever that saves an allocation."""

    encode: Callable[[torch.Tensor], Encoded]
    decode: Callable[[Encoded], torch.Tensor]

    def reduce(self, parts: list[Encoded]) -> Encoded:
        total = self.decode(parts[0]) * (WEIGHTS[0] / sum(WEIGHTS))
        for part, weight in zip(parts[1:], WEIGHTS[1:], strict=True):
            total.add_(self.decode(part), alpha=weight / sum(WEIGHTS))
        return self.encode(total)


def encode_uniform(x: torch.Tensor) -> Encoded:
    lo, hi = x.amin(dim=1, keepdim=True), x.amax(dim=1, keepdim=True)
    return (x - lo).mul_(255 / (hi - lo)).round_().to(torch.uint8), lo, hi


def decode_uniform(encoded: Encoded) -> torch.Tensor:
    codes, lo, hi = encoded
    return codes.float().mul_((hi - lo) / 255).add_(lo)


def encode_blockwise(x: torch.Tensor) -> Encoded:
    sizes = x.abs()
    peak = sizes.amax(dim=1, keepdim=True)
    return sizes.mul_(127**2 / peak).sqrt_().round_().copysign_(x).to(torch.int8), peak


def decode_blockwise(encoded: Encoded) -> torch.Tensor:
    codes, peak = encoded
    levels = codes.float()
    return levels.mul_(levels.abs()).mul_(peak / 127**2)


def encode_4bit(x: torch.Tensor) -> Encoded:
    groups = x.view(len(x), -1, 32)
    peaks = groups.abs().amax(dim=2, keepdim=True)
    peak = peaks.amax(dim=1, keepdim=True)
    scales = ((ONE + (1 << 18) - (peaks / peak).view(torch.int32)) >> 19).clamp_(max=255).to(torch.uint8)
    codes = (groups * (7 / (peak * fractions(scales)))).round_().to(torch.int8)
    return (codes[..., ::2] & 15) | (codes[..., 1::2] << 4), scales, peak


def decode_4bit(encoded: Encoded) -> torch.Tensor:
    pairs, scales, peak = encoded
    codes = torch.stack([pairs << 4, pairs & -16], dim=3).flatten(2)
    return codes.float().mul_(fractions(scales) * peak / 112).flatten(1)


def fractions(scales: torch.Tensor) -> torch.Tensor:
    return (ONE - (scales.int() << 19)).view(torch.float32)


CASES: list[tuple[p2pavg.CompressionBase, TorchCodec | None]] = [
    (p2pavg.NoCompression(), TorchCodec(lambda x: (x,), lambda e: e[0])),
    (p2pavg.Float16Compression(), TorchCodec(lambda x: (x.clamp(-65504, 65504).half(),), lambda e: e[0].float())),
    (p2pavg.BFloat16Compression(), TorchCodec(lambda x: (x.bfloat16(),), lambda e: e[0].float())),
    (p2pavg.ScaledFloat16Compression(), None),
    (p2pavg.Uniform8BitQuantization(), TorchCodec(encode_uniform, decode_uniform)),
    (p2pavg.Quantile8BitQuantization(), None),
    (p2pavg.BlockwiseQuantization(), TorchCodec(encode_blockwise, decode_blockwise)),
    (p2pavg.Blockwise4BitQuantization(), TorchCodec(encode_4bit, decode_4bit)),
]


def median_seconds(steps: dict[str, Step], repeats: int) -> dict[str, float]:
    """Interleaves the steps, so that a busy moment hits them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats + 1):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def native_steps(codec: p2pavg.CompressionBase, inputs: list[torch.Tensor], result: torch.Tensor) -> dict[str, Step]:
    payloads, target = [make_payload([x], codec) for x in inputs], make_payload([result], codec)
    chunks, size = len(target.offsets) - 1, target.offsets[-1]
    scratch, out = memoryview(bytearray(size)), memoryview(bytearray(size))
    parts = [payload.encode(0, chunks, memoryview(bytearray(size))) for payload in payloads]
    return {
        "check": payloads[0].find_non_finite,
        "encode": lambda: payloads[0].encode(0, chunks, scratch),
        "reduce": lambda: target.reduce(0, chunks, parts, WEIGHTS, out),
        "apply": lambda: target.apply(out, 1),
    }


def torch_steps(codec: TorchCodec, inputs: list[torch.Tensor], result: torch.Tensor) -> dict[str, Step]:
    """Like the native steps, these start and end with wire bytes in host memory."""

    def to(device: torch.device | str, encoded: Encoded) -> Encoded:
        return tuple(tensor.to(device) for tensor in encoded)

    def reduce() -> Encoded:
        return to("cpu", codec.reduce([to(result.device, part) for part in parts]))

    parts = [to("cpu", codec.encode(x)) for x in inputs]
    mean = reduce()
    return {
        "torch encode": lambda: to("cpu", codec.encode(inputs[0])),
        "torch reduce": reduce,
        "torch apply": lambda: result.copy_(codec.decode(to(result.device, mean))),
    }


def measure(
    codec: p2pavg.CompressionBase, rival: TorchCodec | None, inputs: list[torch.Tensor], repeats: int
) -> dict[str, float]:
    ours, theirs = torch.empty_like(inputs[0]), torch.empty_like(inputs[0])
    seconds = median_seconds(
        native_steps(codec, inputs, ours) | (torch_steps(rival, inputs, theirs) if rival else {}), repeats
    )
    exact = torch.stack([x * weight for x, weight in zip(inputs, WEIGHTS, strict=True)]).sum(0) / sum(WEIGHTS)
    limit = 8e-3 if isinstance(codec, p2pavg.Blockwise4BitQuantization) else 8e-4
    if not (ours - exact).square().mean() < limit or (rival and not (ours - theirs).square().mean() < 1e-6):
        sys.exit(f"{codec}: the results differ")
    return seconds


def cell(seconds: dict[str, float], step: str, size: int) -> str:
    speedup = f" ({seconds[f'torch {step}'] / seconds[step]:.1f}x)" if f"torch {step}" in seconds else ""
    return f"{size / seconds[step] / 1e9:.1f}{speedup}"


def main() -> None:
    parser = make_parser("benchmark kernels", __doc__)
    parser.add_argument("--mib", type=int, default=25, help="size of the fp32 tensor (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if min(args.mib, args.repeats) < 1:
        parser.error("--mib and --repeats must be at least 1")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = [torch.randn(args.mib * (1 << 18) // BLOCK, BLOCK, device=args.device) for _ in WEIGHTS]
    kernel = make_payload(inputs, p2pavg.NoCompression()).kernel
    print(f"{args.mib} MiB of fp32, {len(WEIGHTS)} parts, kernel {kernel}: GB/s (times torch's speed)\n")
    print("| codec | check | encode | reduce | apply |\n|---|---|---|---|---|")
    speedups = []
    for codec, rival in CASES:
        seconds = measure(codec, rival, inputs, args.repeats)
        cells = [cell(seconds, step, inputs[0].nbytes) for step in ("check", "encode", "reduce", "apply")]
        if isinstance(codec, p2pavg.NoCompression) and inputs[0].is_cpu:
            cells[1] = "no copy"
        print(f"| {type(codec).__name__} | {' | '.join(cells)} |", flush=True)
        if isinstance(codec, p2pavg.Uniform8BitQuantization | p2pavg.BlockwiseQuantization):
            speedups.append(seconds["torch reduce"] / seconds["reduce"])
    note = f"the target is {WANTED_SPEEDUP}x" if inputs[0].is_cpu else "both include the copies to and from the host"
    print(f"\nThe fused 8-bit reduction is at least {min(speedups):.1f}x torch's speed; {note}.")


if __name__ == "__main__":
    main()

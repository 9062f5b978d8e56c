"""Tiny models and their data. A model's parameters are one row of a matrix, so many peers can step in one call."""

import functools
import math
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional

HELD_OUT = 1024  # examples
CONTEXT, WIDTH, HEADS, LAYERS, SYMBOLS = 32, 48, 3, 2, 96
SIDE, CLASSES, STROKES, IMAGES = 14, 32, 3, 100_000
PRETRAINING_STEPS, PRETRAINING_BATCH = 2000, 32

_BLOCK = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 3 * WIDTH), (3 * WIDTH, WIDTH)]
_TRANSFORMER = [(SYMBOLS, WIDTH), (CONTEXT, WIDTH), *_BLOCK * LAYERS, (WIDTH, SYMBOLS)]
_CONVNET = [(4 * 4, 16), (3 * 3 * 16, 32), (2 * 2 * 32, 64), (64, CLASSES)]

Data = tuple[torch.Tensor, torch.Tensor]  # examples to train on, and held-out ones; each is a row


@dataclass(frozen=True)
class Task:
    losses: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # for each model, on its own batch
    start: Callable[[int], torch.Tensor]  # the initial parameters, for a seed
    data: Callable[[], Data]
    other_data: Callable[[], Data]  # of another kind
    batch: int
    rates: dict[str, float]  # each inner optimizer's peak rate, the best of a sweep on one machine


def rate_factor(step: int, steps: int) -> float:
    """A short warm-up, and then a straight line to zero."""
    return min(20 * (step + 1) / steps, (steps - step) / (0.95 * steps))


def _matrices(models: torch.Tensor, shapes: list[tuple[int, int]]) -> list[torch.Tensor]:
    parts = models.split([math.prod(each) for each in shapes], dim=1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _random(shapes: list[tuple[int, int]], gain: float, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.cat([gain * torch.randn(math.prod(each), generator=generator) / each[0] ** 0.5 for each in shapes])


def _mean_losses(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    each = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return each.view(len(logits), -1).mean(dim=1)


def _transformer(models: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
    symbols, places, *blocks, head = _matrices(models, _TRANSFORMER)
    count, batch, _ = windows.shape
    rows = windows[..., :-1] + SYMBOLS * torch.arange(count)[:, None, None]
    hidden = (functional.embedding(rows, symbols.flatten(0, 1)) + places[:, None]).flatten(1, 2)
    normed = functools.partial(functional.layer_norm, normalized_shape=[WIDTH])
    for layer in range(LAYERS):
        attend, project, widen, narrow = blocks[4 * layer : 4 * layer + 4]
        thirds = (normed(hidden) @ attend).view(count * batch, CONTEXT, 3 * HEADS, -1).transpose(1, 2).chunk(3, dim=1)
        mixed = functional.scaled_dot_product_attention(*thirds, is_causal=True)
        hidden = hidden.baddbmm(mixed.transpose(1, 2).reshape(hidden.shape), project)
        hidden = hidden.baddbmm((normed(hidden) @ widen).relu(), narrow)
    return _mean_losses(normed(hidden) @ head, windows[..., 1:])


def _convnet(models: torch.Tensor, examples: torch.Tensor) -> torch.Tensor:
    first, second, dense, head = _matrices(models, _CONVNET)
    count, batch, _ = examples.shape
    hidden = examples[..., 1:].reshape(count, batch, SIDE, SIDE, 1)
    for filters, size, stride in ((first, 4, 2), (second, 3, 3)):
        patches = hidden.unfold(2, size, stride).unfold(3, size, stride)
        hidden = (patches.reshape(count, -1, filters.shape[1]) @ filters).relu().view(*patches.shape[:4], -1)
    return _mean_losses((hidden.flatten(2) @ dense).relu() @ head, examples[..., 0].long())


def _split(examples: torch.Tensor) -> Data:
    shuffled = examples[torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))]
    return shuffled[HELD_OUT:], shuffled[:HELD_OUT]


def _windows(texts: Iterable[bytes]) -> Data:
    """Printable ASCII, with one space for any run of white space. No window is there twice."""
    text = torch.frombuffer(bytearray(b" ".join(b" ".join(texts).split())), dtype=torch.uint8)
    symbols = (text.long() - ord(" ")).clamp(0, SYMBOLS - 1)
    return _split(symbols.unfold(0, CONTEXT + 1, CONTEXT + 1).unique(dim=0))


@functools.cache
def _code() -> Data:
    return _windows(each.read_bytes() for each in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


@functools.cache
def _prose() -> Data:
    from p2pavg.cli.demo.data import load_corpus  # only here, since torchft's environment has no p2pavg

    corpus = load_corpus(None)
    return _windows([corpus.train, corpus.held_out])


@functools.cache
def _glyphs(ink: float) -> Data:
    """A class is a few strokes. An image has them turned, moved and bent, under noise. A row begins with its class."""
    generator = torch.Generator().manual_seed(0)
    noise = functools.partial(torch.randn, generator=generator)
    shapes = 1.4 * torch.rand(CLASSES, STROKES, 2, dtype=torch.cfloat, generator=generator) - (0.7 + 0.7j)
    labels = torch.randint(CLASSES, [IMAGES], generator=generator)
    ends = shapes[labels] * torch.polar(1 + 0.1 * noise(IMAGES, 1, 1), 0.2 * noise(IMAGES, 1, 1))
    ends += 0.15 * noise(IMAGES, 1, 1, dtype=torch.cfloat) + 0.12 * noise(ends.shape, dtype=torch.cfloat)
    axis, images = torch.linspace(-1, 1, SIDE), torch.zeros(IMAGES, SIDE * SIDE)
    pixels = (axis[:, None] * 1j + axis).flatten()
    for start, stop in ends.permute(1, 2, 0)[..., None]:
        along = ((pixels - start) / (stop - start)).real.clamp(0, 1)
        images = images.maximum(1 - 5 * (pixels - start - along * (stop - start)).abs())
    return _split(torch.cat([labels[:, None], ink * images + 0.3 * noise(images.shape)], dim=1))


@functools.cache
def _pretrained() -> torch.Tensor:
    model, generator = _random(_TRANSFORMER, 0.5, seed=0)[None].requires_grad_(), torch.Generator().manual_seed(0)
    examples, optimizer = _code()[0], torch.optim.AdamW([model], fused=True)
    for step in range(PRETRAINING_STEPS):
        optimizer.param_groups[0]["lr"] = TASKS["scratch"].rates["AdamW"] * rate_factor(step, PRETRAINING_STEPS)
        optimizer.zero_grad()
        _transformer(
            model, examples[torch.randint(len(examples), [1, PRETRAINING_BATCH], generator=generator)]
        ).backward()
        optimizer.step()
    return model.detach()[0]


TASKS = {
    # A transformer, on the bytes of Python's standard library.
    "scratch": Task(
        _transformer, functools.partial(_random, _TRANSFORMER, 0.5), _code, _prose, 8, {"AdamW": 5e-3, "SGD": 0.3}
    ),
    # The same, trained on that already, goes on with Python's documentation.
    "tune": Task(_transformer, lambda _: _pretrained(), _prose, _code, 8, {"AdamW": 3e-3, "SGD": 0.3}),
    # A convolutional classifier. The other kind of image is a negative.
    "images": Task(
        _convnet,
        functools.partial(_random, _CONVNET, 1.4),
        functools.partial(_glyphs, 1.0),
        functools.partial(_glyphs, -1.0),
        16,
        {"AdamW": 1e-2, "SGD": 0.3},
    ),
}

"""A small byte-level transformer, and the batches and measures that go with it."""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor, nn
from torch.nn import functional

from p2pavg.cli.demo.data import CONTEXT

SYMBOLS = 256
WIDTH, HEADS, LAYERS = 64, 4, 2
HELD_OUT_WINDOWS = 96


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_inputs = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention_output = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, stream: Tensor) -> Tensor:
        query, key, value = self.attention_inputs(stream).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.attention_output(attended.transpose(1, 2).flatten(2))
        output: Tensor = stream + self.feed_forward(stream)
        return output


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Parameter(0.1 * torch.randn(SYMBOLS, WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte of each window from those before it, in nats."""
        logits = self.layers(functional.embedding(windows[:, :-1], self.symbols) + self.positions)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def digest(self) -> str:
        return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in self.parameters())).hexdigest()


class Windows:
    """Every run of `CONTEXT + 1` bytes in a text."""

    def __init__(self, text: bytes) -> None:
        self._all = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)

    def sample(self, count: int) -> Tensor:
        return self._all[torch.randint(len(self._all), (count,))].long()

    def spread(self) -> Tensor:
        """The same windows every time, from the whole text."""
        return self._all[:: max(1, len(self._all) // HELD_OUT_WINDOWS)][:HELD_OUT_WINDOWS].long()

"""The demo's text. The model reads bytes, so any language works and there is no tokenizer."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from p2pavg.cli.options import UsageError, read_file
from p2pavg.net.files import plain_text

logger = logging.getLogger(__name__)

CONTEXT = 64  # bytes that the model sees at once
HELD_OUT_SHARE = 10  # one part in so many
MIN_BYTES = HELD_OUT_SHARE * (CONTEXT + 1)
MAX_BYTES = 64 << 20  # far more than a demo gets through


@dataclass(frozen=True)
class Corpus:
    source: str
    train: bytes
    held_out: bytes

    def shard(self, rank: int, count: int) -> bytes:
        """No two trainers see the same text, so each gains from the others only by averaging."""
        return self.train[len(self.train) * rank // count : len(self.train) * (rank + 1) // count]


def load_corpus(file: str | None) -> Corpus:
    source, text = ("Python's documentation", _documentation()) if file is None else (file, _read(file))
    if len(text) < MIN_BYTES:
        raise UsageError(f"{source} has {len(text)} bytes of text, and the demo needs at least {MIN_BYTES}")
    cut = len(text) - len(text) // HELD_OUT_SHARE
    return Corpus(source, text[:cut], text[cut:])


def _documentation() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError("this Python was installed without its documentation; pass --data FILE") from None
    # Topics quote one another, and a paragraph on both sides of the cut would flatter the held-out loss.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n\n".join(paragraphs).encode()


def _read(file: str) -> bytes:
    data = read_file(file, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        logger.warning("Using only the first %d MiB of %s", MAX_BYTES >> 20, file)
    text = plain_text(data[:MAX_BYTES])
    if "\0" in text:
        raise UsageError(f"{file} isn't a text file; if it is compressed, unpack it first")
    return text.rstrip().encode()

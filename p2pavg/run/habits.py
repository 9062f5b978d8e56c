"""What peers may differ in and still train together, though they seldom mean to. `doubts.py` compares them."""

from __future__ import annotations

from typing import Annotated

import msgspec

from p2pavg.net.wire import Count, Finite, Message
from p2pavg.run.lineage import Hash

MAX_RATES = 8  # parameter groups whose learning rates are compared


class Habits(Message, frozen=True):
    frozen: Hash = b""  # digests of the frozen parameters,
    names: Hash = b""  # and of the trainable ones' names, where the trainer gave any
    inner_steps: Count = 0
    step: Count = 0  # the global step after the last landing, and
    rates: Annotated[tuple[Finite, ...], msgspec.Meta(max_length=MAX_RATES)] = ()  # the learning rates that it used

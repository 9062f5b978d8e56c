"""What a round does with a model's *extras*: its buffers, and the parameters that the outer step doesn't move. Pure.

1. A peer offers those that it has changed. Only the offers of peers whose updates count are taken.
2. Floats take the weighted mean among those who offer them, so one that nobody else has changed keeps its new value.
3. An *exact* offer, such as a counter, is taken bit for bit from one peer, and only if nobody offers a mean.
4. That peer is the heaviest that hasn't just joined. It also decides the dtype and the shape.

They travel behind the fragment's update, in the same round. Whoever doesn't give one sends zeros.

What changes after the last exchange, as a moving average that follows each step does, gets a *closing* round in
`finish`, with equal weights and no update. That counts only if all peers come, or some would be left with other values.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from p2pavg.net.identity import PeerID
from p2pavg.run import masks
from p2pavg.run.messages import Contribution, Form


class Part(NamedTuple):
    number: int  # of the extra, in the lineage's origin
    form: Form
    givers: frozenset[PeerID]
    share: float  # of the round's weight, which those have


def plan(counted: Mapping[PeerID, Contribution], shares: Mapping[PeerID, float]) -> list[Part]:
    updates = {id_: each.update for id_, each in counted.items() if each.update}
    offers: dict[int, dict[PeerID, Form]] = defaultdict(dict)
    for peer_id in sorted(updates, key=lambda id_: (counted[id_].joining, -shares[id_], updates[id_].fingerprint)):
        for form, mask in updates[peer_id].extras:
            for number in masks.indices(mask):
                offers[number][peer_id] = form
    parts = []
    for number, forms in sorted(offers.items()):
        form = min(forms.values(), key=lambda each: each.exact)
        givers = [id_ for id_, each in forms.items() if each == form]
        if form.exact or len(givers) == 1 < len(counted):  # scaling a lone offer back up would round it
            form, givers = Form(form.dtype, form.shape, exact=True), givers[:1]
        share = 1.0 if len(givers) == len(counted) else math.fsum(shares[id_] for id_ in givers)
        parts.append(Part(number, form, frozenset(givers), share))
    return parts

"""Uses an installed p2pavg as its owner would, and prints where each of its modules came from."""

import sys

import torch

import p2pavg

mine, theirs = torch.arange(1000.0), torch.arange(1000.0) + 2
options = {"prefix": "installed", "target_group_size": 2, "compression": p2pavg.Float16Compression()}
with (
    p2pavg.DHT([]) as first,
    p2pavg.DHT(first.get_visible_maddrs()) as second,
    p2pavg.DecentralizedAverager([mine], first, **options) as one,
    p2pavg.DecentralizedAverager([theirs], second, **options) as other,
):
    for step in [one.step(wait=False, timeout=120), other.step(wait=False, timeout=120)]:
        assert set(step.result(120)) == {first.peer_id, second.peer_id}

assert torch.equal(mine, torch.arange(1000.0) + 1)
assert torch.equal(theirs, mine)
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "p2pavg" and hasattr(module, "__file__"):
        print(module.__file__)

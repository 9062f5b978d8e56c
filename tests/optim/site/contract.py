"""What a site relies on in its `Group`. Both ranks of a pair run this, over gloo and in the simulator."""

import pytest
import torch

from p2pavg.optim.site.tensors import local_part


def check_collectives(group, shard, sleep):
    """`shard(model)` gives it sharded parameters."""
    first, _ = group.ranks
    for_each = torch.tensor([10 * group.rank, 1, 2][: 2 + group.rank], dtype=torch.uint8, device=group.device)
    expected = [1, 1] if group.rank == first else [1, 2]
    group.exchange(for_each, [1, 1 + group.rank], received := for_each.new_empty(sum(expected)), expected)
    assert received.tolist() == ([0, 10] if group.rank == first else [1, 1, 2])
    assert group.mesh().get_coordinate()[0] == group.rank

    began = group.now()
    group.broadcast(torch.zeros(1, device=group.device))  # both have read their clocks
    if group.rank == first:
        sleep(0.11)
    group.broadcast(tensor := torch.full((2, 3), 1.0 + group.rank, device=group.device))
    assert tensor.tolist() == [[1.0 + first] * 3] * 2
    assert group.now() - began >= 0.1

    model = torch.nn.Linear(2, 3, bias=False)
    model.weight.data = whole = torch.arange(6.0).view(3, 2)
    weight = shard(model).weight
    assert local_part(weight).tolist() == whole.chunk(2)[group.ranks.index(group.rank)].tolist()


def check_timeout(group, timeout, meet):
    """The second rank comes only when the first has given up, as `meet()` tells it. The group stays broken."""
    if group.rank == group.ranks[0]:
        began = group.now()
        with pytest.raises(RuntimeError):
            group.broadcast(torch.zeros(1))
        assert group.now() - began >= timeout
    meet()
    with pytest.raises(RuntimeError):
        group.broadcast(torch.zeros(1))


def check_death(group, die):
    """The group's timeout is longer than a test may take."""
    if group.rank != group.ranks[0]:
        die()
    with pytest.raises(RuntimeError):
        group.exchange(torch.zeros(2, dtype=torch.uint8), [1, 1], torch.zeros(2, dtype=torch.uint8), [1, 1])

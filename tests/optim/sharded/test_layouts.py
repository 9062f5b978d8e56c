"""The geometry: tiles, the ranks' parts, and where those meet a model's shards."""

import itertools
import math
import random

import pytest
import torch

from p2pavg.optim.replica.fragments import cut
from p2pavg.optim.replica.measures import Meter, Reading
from p2pavg.optim.replica.spread import BLOCK_VALUES, Spread
from p2pavg.optim.sharded.rows import Rows
from p2pavg.optim.sharded.store import form
from p2pavg.optim.site.shards import overlaps


def some_fragments(rng):
    sizes = [rng.choice([0, 1, 1024, rng.randrange(5000), rng.randrange(90_000)]) for _ in range(rng.randint(1, 8))]
    return (sizes := [*sizes, 7]), cut(sizes, rng.randint(1, 5), through_tensors=True)


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_parts_follow_each_other_end_at_blocks_and_measure_as_the_whole_does(seed):
    rng = random.Random(seed)
    sizes, fragments = some_fragments(rng)
    dtypes = [rng.choice([torch.float32, torch.float64, torch.complex64]) for _ in sizes]
    values = [
        torch.randn(n, dtype=d, generator=torch.Generator().manual_seed(seed))
        for n, d in zip(sizes, dtypes, strict=True)
    ]

    def measure(spread, fragment):
        parts = [[values[i][start:stop] for i, start, stop, _ in own] for own in spread.cuts[fragment]]
        meters = [Meter(spread, rank) for rank in range(spread.ranks)]
        kinds = [dtypes[piece.parameter] for piece in spread.fragments[fragment]]
        reading = Reading.of_all(
            [
                meter.subtract(fragment, own, zeros, zeros, kinds)
                for meter, own in zip(meters, parts, strict=True)
                for zeros in [list(map(torch.zeros_like, own))]
            ]
        )
        return reading.norm, reading.fingerprint, reading.update.tolist(), reading.digest

    spread = Spread(fragments, rng.choice([2, 3, 5, 8, 200]))
    for number, pieces in enumerate(fragments):
        for piece, parts in zip(pieces, zip(*spread.cuts[number], strict=True), strict=True):
            assert [each.start for each in parts] + [piece.stop] == [piece.start] + [each.stop for each in parts]
            assert all(each.stop == piece.stop or (each.stop - piece.start) % BLOCK_VALUES == 0 for each in parts)
        assert measure(spread, number) == measure(Spread(fragments, 1), number)
        whole = torch.cat([values[i][start:stop].abs().double() for i, start, stop, _ in pieces])
        assert measure(spread, number)[0] == pytest.approx(float(whole.norm()), rel=1e-5)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_each_rank_has_its_share_of_every_fragment(ranks):
    sizes = [50_257 * 768, *[768, 768, 3 * 768 * 768, 768 * 768, 8 * 768 * 768] * 12]
    spread = Spread(cut(sizes, 4, through_tensors=True), ranks)
    for pieces, parts in zip(spread.fragments, spread.cuts, strict=True):
        share = sum(each.stop - each.start for each in pieces) / ranks
        assert max(sum(each.stop - each.start for each in own) for own in parts) < 1.01 * share


@pytest.mark.parametrize(
    "sizes", [[40, 8, 8, 1], [70_000, 1, 3000], [50_257 * 768, *[768, 3 * 768**2, 8 * 768**2] * 12]]
)
def test_a_checkpoint_has_one_shape_for_the_usual_settings_of_streaming(sizes):
    forms, settings = [form([each], torch.float32) for each in sizes], [(1, False), (2, True), (3, True), (49, True)]
    layouts = [(Rows(forms, fragments), overlaps) for fragments, overlaps in settings]
    ((count, width),) = {(rows.spread.count, rows.width(1, overlaps=overlaps)) for rows, overlaps in layouts}
    assert count * width < 11 * sum(sizes) + 3e6


@pytest.mark.parametrize("seed", range(30))
def test_overlaps_are_exactly_the_values_that_a_run_and_a_shard_have_in_common(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 6) for _ in range(rng.randrange(4))]
    whole, shard = torch.arange(math.prod(shape)).view(shape), []
    for size in shape:
        runs = [range(*each) for each in itertools.pairwise(sorted({0, size, *rng.choices(range(size), k=2)}))]
        shard.append(tuple(rng.sample(runs, rng.randint(1, len(runs)))))
    local = whole
    for dim, runs in enumerate(shard):
        local = local.index_select(dim, torch.tensor([each for run in runs for each in run]))
    for start, stop in itertools.combinations_with_replacement(range(0, whole.numel() + 1, whole.numel() // 12 + 1), 2):
        found = []
        for each in overlaps(shape, start, stop, tuple(shard)):
            assert torch.equal(each.in_run(whole.flatten()[start:stop]), local[each.local])
            found += local[each.local].flatten().tolist()
        assert sorted(found) == sorted(each for each in local.flatten().tolist() if start <= each < stop)

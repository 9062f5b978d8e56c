"""average_metrics."""

import math

import numpy as np
import pytest
import torch

from p2pavg import MatchmakingException, average_metrics
from p2pavg.errors import ShutdownError
from tests.averaging.loopback import average, on_threads, value


def together(dhts, metrics, weights):
    options = {"expected_peers": len(dhts), "min_matchmaking_time": 0.02}
    return on_threads(lambda dht, own, w: average_metrics(dht, "test", own, w, **options), dhts, metrics, weights)


def test_each_key_is_averaged_over_the_peers_that_gave_it(swarm):
    dhts = [swarm.dht() for _ in range(3)]
    metrics = [{"loss": 1, "rate": np.float32(0.5)}, {"loss": torch.tensor(5.0, requires_grad=True)}, {"rate": 2.0}]
    assert together(dhts, metrics, [3, 1, 6]) == 3 * [{"loss": 2.0, "rate": 1.5}]
    assert together(dhts, [{"new": 1}, {}, {"new": 9, "unweighted": 9}], [1, 1, 0]) == 3 * [{"new": 1.0}]


def test_a_diverged_loss_shows_and_spoils_no_other_key(swarm):
    first, second = together([swarm.dht(), swarm.dht()], [{"loss": math.nan, "x": 1}, {"loss": 1, "x": 2}], [1, 1])
    assert (math.isnan(first["loss"]), math.isnan(second["loss"]), first["x"], second["x"]) == (True, True, 1.5, 1.5)


def test_it_may_share_a_prefix_with_an_averager(swarm):
    peers = swarm.averagers(1, 3)
    assert together([peer.dht for peer in peers], [{"x": 1}, {"x": 2}], [1, 1]) == 2 * [{"x": 1.5}]
    average(peers)
    assert value(peers[0]) == 2


def test_failures(swarm):
    dht = swarm.dht()
    for arguments, kind, message in [
        (("test", {"loss": "low"}), TypeError, "loss"),
        (("test", {"loss": torch.ones(2)}), TypeError, "loss"),
        (("test", {1: 1.0}), TypeError, "strings"),
        (("test", [1.0, 2.0]), TypeError, "must map"),
        (("test", {}, -1), ValueError, "weight"),
        ((None, {}), ValueError, "prefix"),
    ]:
        with pytest.raises(kind, match=message):
            average_metrics(dht, *arguments, timeout=0)
    with pytest.raises(MatchmakingException, match="no group within"):
        average_metrics(dht, "test", {"loss": 1}, timeout=0.05)
    dht.shutdown()
    with pytest.raises(ShutdownError):
        average_metrics(dht, "test", {"loss": 1})

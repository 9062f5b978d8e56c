"""DecentralizedAverager's blocking API: what a step does to the caller's tensors, and what it reports."""

import copy
import dataclasses
import pickle
import threading

import pytest
import torch

from p2pavg import (
    AllreduceException,
    AveragingMode,
    AveragingStage,
    DecentralizedAverager,
    Float16Compression,
    MatchmakingException,
    Reason,
    get_dht_time,
)
from tests.averaging.loopback import PATIENCE, average, named, on_threads, results, until, value


def assorted_tensors(seed):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(dtype)

    halves = [random(1000, dtype=dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64)]
    return [random(300, 1001), random(), random(0, 3), random(40, 30).T, random(99)[::3], *halves]


@pytest.mark.parametrize("same_host_lanes", [True, False])
def test_blocking_steps_give_everyone_the_same_bits_of_the_weighted_mean(swarm, same_host_lanes):
    weights, tensors = [1, 2.5, 0.25], [assorted_tensors(seed) for seed in range(3)]
    expected = [
        sum(w * t.double() for w, t in zip(weights, ts, strict=True)) / 3.75 for ts in zip(*tensors, strict=True)
    ]
    peers = [swarm.averager(each, swarm.dht(same_host_lanes=same_host_lanes), expected_peers=3) for each in tensors]
    gathers = [None, ("tuple", 1), {"key": [b"bytes", 2.0]}]
    gathered = on_threads(lambda peer, gather, weight: peer.step(gather, weight=weight), peers, gathers, weights)
    assert gathered == 3 * [{peer.peer_id: gather for peer, gather in zip(peers, gathers, strict=True)}]
    for mean, first, *others in zip(expected, *tensors, strict=True):
        torch.testing.assert_close(first, mean.to(first.dtype))
        assert all(torch.equal(first, other) for other in others)


def test_leaves_and_grad_buffers_are_updated_in_place_and_training_goes_on(swarm):
    models = [torch.nn.Linear(3, 1, bias=False) for _ in range(2)]
    for number, model in enumerate(models):
        torch.nn.init.constant_(model.weight, 2.0 * number)
        model(torch.full((3,), 10.0 * number)).backward()
    addresses = [(model.weight.data_ptr(), model.weight.grad.data_ptr()) for model in models]
    average(swarm.averagers(*([model.weight, model.weight.grad] for model in models)))
    for model, before in zip(models, addresses, strict=True):
        assert (model.weight.data_ptr(), model.weight.grad.data_ptr()) == before
        assert (model.weight.is_leaf, model.weight.requires_grad) == (True, True)
        model(torch.ones(3)).backward()
        assert (model.weight.tolist(), model.weight.grad.tolist()) == ([[1.0] * 3], [[6.0] * 3])


def test_a_generator_of_parameters_whose_storage_is_replaced_later(swarm):
    models = [torch.nn.Linear(3, 1) for _ in range(2)]
    peers = swarm.averagers(*(model.parameters() for model in models))
    for number, model in enumerate(models):
        for parameter in model.parameters():
            parameter.data = torch.full_like(parameter, number)
    average(peers)
    assert [(peer.total_size, value(peer)) for peer in peers] == 2 * [(4, 0.5)]


class GradientAverager(DecentralizedAverager):
    """Shaped like OpenDiLoCo's: attributes come before `__init__`, and `step` has another signature."""

    def __init__(self, parameters, dht, **options):
        self.main_parameters, self.offloaded_optimizer, self.warn = parameters, object(), True
        self.local_samples_accumulated = self.local_times_accumulated = 0
        self._own = dict(vars(self))
        super().__init__(averaged_tensors=[torch.zeros_like(each) for each in parameters], dht=dht, **options)

    def schedule_step(self, scheduled_time=None, **options):
        return super().step(scheduled_time=scheduled_time, wait=False, require_trigger=True, **options)

    def step(self, control, samples):
        with self.get_tensors() as gradients:
            for gradient, parameter in zip(gradients, self.main_parameters, strict=True):
                gradient.copy_(parameter)
        control.weight = samples
        control.allow_allreduce()
        return control.result(PATIENCE)


def test_a_subclass_schedules_early_and_triggers_later(swarm):
    peers = swarm.averagers(4, 8, kind=GradientAverager)
    for _ in range(2):
        controls = [peer.schedule_step(get_dht_time() + 600, timeout=60) for peer in peers]
        until(lambda: all(each.stage is AveragingStage.AWAITING_TRIGGER for each in controls))  # noqa: B023
        on_threads(GradientAverager.step, peers, controls, [3, 1])
        assert [value(peer) for peer in peers] == [5, 5]
    assert all(getattr(peers[0], name) is own for name, own in peers[0]._own.items())
    assert not any(hasattr(DecentralizedAverager, name) for name in [*peers[0]._own, "schedule_step"])


def test_weights_of_zero_and_alpha(swarm):
    a, b, c = (swarm.averager(x, averaging_alpha=alpha, expected_peers=3) for x, alpha in ((2, 1), (6, 0.25), (9, 1)))
    average([a, b, c], weight=0)
    assert [value(peer) for peer in (a, b, c)] == [2, 6, 9]
    results([a.step(wait=False), b.step(weight=torch.tensor(1), wait=False), c.step(weight=0, wait=False)])
    assert [value(peer) for peer in (a, b, c)] == [4, 5.5, 4]
    assert c.last_round.total_weight == 2


def test_clients_average_through_an_auxiliary_peer(swarm):
    by_option = swarm.averager(1, client_mode=True, expected_peers=3)
    by_dht = swarm.averager(3, swarm.dht(client_mode=True), expected_peers=3)
    peers = [by_option, by_dht, swarm.averager(100, auxiliary=True, expected_peers=3)]
    assert [set(each) for each in average(peers)] == 3 * [{peer.peer_id for peer in peers}]
    assert [(peer.mode, peer.client_mode, value(peer)) for peer in peers] == [
        (AveragingMode.CLIENT, True, 2),
        (AveragingMode.CLIENT, True, 2),
        (AveragingMode.AUX, False, 100),
    ]
    assert set(by_option.last_round.bytes_sent) == {peers[2].peer_id}


def test_group_bits_separate_peers_until_they_are_set_alike(swarm):
    a, b = (swarm.averager(x, initial_group_bits=bits, target_group_size=2) for x, bits in ((1, "01"), (3, "10")))
    controls = [peer.step(wait=False, timeout=0.2) for peer in (a, b)]
    assert all(isinstance(control.exception(PATIENCE), MatchmakingException) for control in controls)
    b.set_group_bits("01")
    assert b.get_group_bits() == "01"
    average([a, b])
    assert (value(a), {a.get_group_bits(), b.get_group_bits()}) == (2, {"10", "11"})
    with pytest.raises(ValueError, match="bits"):
        a.set_group_bits("012")


def test_the_report_of_a_round(swarm):
    a, b = swarm.averagers([torch.ones(4096)], [torch.zeros(4096)], compression=Float16Compression())
    assert a.last_round is None
    average([a, b], weight=1.5)
    report = a.last_round
    assert (report.round_id, report.members) == (b.last_round.round_id, b.last_round.members)
    assert set(report.members) == {a.peer_id, b.peer_id}
    assert (report.total_weight, report.attempts, report.missed_rounds, report.excluded) == (3, 1, 0, ())
    assert report.bytes_sent == report.bytes_received == {b.peer_id: 2 * 4096}
    assert set(report.seconds) == {"matchmaking", "allreduce", "commit"}
    assert all(seconds >= 0 for seconds in report.seconds.values())
    assert pickle.loads(pickle.dumps(report)) == copy.deepcopy(report) == report
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.attempts = 2
    average([a, b])
    assert a.last_round.round_id != report.round_id


def test_a_non_finite_peer_raises_with_a_report_that_pickles_and_is_back_next_round(swarm):
    a, b, c = peers = swarm.averagers(1, 3, float("inf"), tensor_infos=["embedding"])
    controls = [peer.step(wait=False) for peer in peers]
    results(controls[:2])
    with pytest.raises(AllreduceException, match=r"tensor 0 \(embedding\) has a NaN or an infinity") as raised:
        controls[2].result(PATIENCE)
    clone = pickle.loads(pickle.dumps(raised.value))
    assert (type(clone), str(clone), clone.report) == (AllreduceException, str(raised.value), raised.value.report)
    assert clone.report.excluded == a.last_round.excluded
    (exclusion,) = clone.report.excluded
    assert (exclusion.peer_id, exclusion.name, exclusion.phase) == (c.peer_id, "c", "allreduce")
    assert exclusion.reason == Reason.NON_FINITE == "non_finite"
    assert ([value(peer) for peer in peers], c.last_round) == ([2, 2, float("inf")], None)
    with c.get_tensors() as (tensor,):
        tensor.fill_(5)
    late = c.step(wait=False)
    until(lambda: "missed the last round" in late._waiting_for())
    average([a, b])
    assert (len(late.result(PATIENCE)), value(c), c.last_round.missed_rounds) == (3, 3, 1)


def test_a_peer_with_other_tensors_is_refused_with_both_names(swarm):
    peers = swarm.averagers([torch.ones(18)], [torch.ones(18)], [torch.ones(20)])
    controls = [peer.step(wait=False) for peer in peers]
    with pytest.raises(MatchmakingException, match=r"tensor 0.*\[20\].*\[18\]") as raised:
        controls[2].result(PATIENCE)
    assert type(pickle.loads(pickle.dumps(raised.value))) is MatchmakingException
    assert [len(each) for each in results(controls[:2])] == [2, 2]
    assert named(peers[0].last_round) == named(raised.value.report) == {"c": "schema_mismatch"}


def test_a_tensor_that_changed_its_shape_fails_only_its_own_step(swarm):
    peers = swarm.averagers(1, 3, 9)
    with peers[2].get_tensors() as (tensor,):
        tensor.resize_(4)
    controls = [peer.step(wait=False) for peer in peers]
    assert "must keep their shape" in str(controls[2].exception(PATIENCE))
    results(controls[:2])
    assert [value(peer) for peer in peers] == [2, 2, 9]


def test_a_timeout_bounds_finding_a_group_and_the_averager_still_works(swarm):
    a, b = swarm.averagers(1, 3)
    for timeout in (0, 0.2):
        with pytest.raises(MatchmakingException, match=f"no group within {timeout} s") as raised:
            a.step(timeout=timeout)
    assert "no step yet from b" in str(raised.value)
    assert (named(raised.value.report), value(a)) == ({"b": "straggler"}, 1)
    average([a, b], timeout=PATIENCE)
    assert value(a) == 2


def test_a_blocking_step_under_ones_own_lock_raises(swarm):
    averager = swarm.averager(1, min_group_size=1)
    with averager.get_tensors(), pytest.raises(RuntimeError, match=r"inside get_tensors\(\)"):
        averager.step()
    assert averager.step("alone") == {averager.peer_id: "alone"}


def test_a_round_waits_for_the_lock_and_reads_what_was_written_under_it(swarm):
    a, b = swarm.averagers(1, 3)
    with a.get_tensors() as (tensor,):
        controls = [peer.step(wait=False) for peer in (a, b)]
        until(lambda: "holds get_tensors()" in controls[0]._waiting_for())
        tensor.fill_(5)
    results(controls)
    assert value(a) == value(b) == 4


def test_a_round_keeps_a_writer_out_while_it_exchanges(swarm):
    a, b = swarm.averagers(1, 3)
    seen = []
    reader = threading.Thread(target=lambda: seen.append(value(b)))
    with a.get_tensors():
        controls = [peer.step(wait=False) for peer in (a, b)]
        until(lambda: b._tensor_lock._exchanging)
        reader.start()
        reader.join(0.1)
    results(controls)
    reader.join(PATIENCE)
    assert seen == [2]


def test_steps_from_many_threads_take_turns(swarm):
    a, b = swarm.averagers(1, 3)
    gathered = on_threads(lambda peer, number: peer.step(number), 4 * [a, b], range(8))
    assert sorted(each[a.peer_id] for each in gathered) == [0, 0, 2, 2, 4, 4, 6, 6]
    assert sorted(each[b.peer_id] for each in gathered) == [1, 1, 3, 3, 5, 5, 7, 7]

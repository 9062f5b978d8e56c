"""Rounds with no faults, on the simulated network."""

import pytest
import torch
import trio

from p2pavg import AveragingStage, BlockwiseQuantization, MatchmakingException
from tests.dht import swarm
from tests.sim.trainers import add_averager, average, finish, named, start_trainer, start_trainers
from tests.sim.world import simulated, until


def awkward_tensors(seed):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(dtype)

    tensors = [random(300, 70).t(), random(0, 3), random(), random(9000)[::3], random(400_000)]
    return tensors + [random(33, dtype=dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64)]


@pytest.mark.parametrize("count", [2, 3, 5])
@simulated
async def test_members_get_the_same_bits_of_the_weighted_mean(world, count):
    trainers = await start_trainers(world, count, {i: {"tensors": awkward_tensors(i)} for i in range(count)})
    weights = [0.5 + index for index in range(count)]
    controls = [trainer.step({"at": (trainer.name,)}, weight=w) for trainer, w in zip(trainers, weights, strict=True)]
    await finish(controls)
    for index, tensor in enumerate(trainers[0].tensors):
        mean = sum(w * awkward_tensors(i)[index].double() for i, w in enumerate(weights)) / sum(weights)
        eps = torch.finfo(tensor.dtype).eps
        torch.testing.assert_close(tensor.double(), mean, rtol=eps, atol=4 * eps)
        assert all(torch.equal(tensor, other.tensors[index]) for other in trainers)
    for trainer, control in zip(trainers, controls, strict=True):
        assert control.result() == {each.id: {"at": (each.name,)} for each in trainers}
        report = trainer.report
        assert (report.round_id, report.members) == (trainers[0].report.round_id, tuple(sorted(control.result())))
        assert (report.total_weight, report.attempts, report.excluded) == (sum(weights), 1, ())
        assert set(report.bytes_sent) == set(report.bytes_received) == set(report.members) - {trainer.id}


@simulated
async def test_a_lossy_codec_keeps_replicas_identical(world):
    each = {i: {"tensors": awkward_tensors(i)} for i in range(3)}
    trainers = await start_trainers(world, 3, each, compression=BlockwiseQuantization())
    await average(trainers)
    assert all(all(map(torch.equal, trainers[0].tensors, other.tensors)) for other in trainers)
    assert sum(trainers[0].report.bytes_sent.values()) < 700_000


@simulated
async def test_a_steady_round_needs_no_lookup_no_dial_and_no_timer(world):
    trainers = await start_trainers(world, 4, min_matchmaking_time=5)
    await average(trainers)
    streams, reads = set(world.streams), [each.matchmaker._registration.last_read for each in trainers]
    await finish([trainer.step() for trainer in trainers], within=8 * world.latency)
    assert set(world.streams) <= streams
    assert [each.matchmaker._registration.last_read for each in trainers] == reads


@simulated
async def test_a_full_group_closes_at_once(world):
    trainers = await start_trainers(world, 4, target_group_size=4, min_matchmaking_time=30)
    await average(trainers, within=0.2)
    assert [trainer.value for trainer in trainers] == [2.5] * 4


@pytest.mark.parametrize("seed", range(5))
@simulated
async def test_peers_that_start_and_step_at_once_form_one_group(world, seed):
    hosts = [world.add_host() for _ in range(4)]

    async def run(index):
        trainer = await start_trainer(world, str(index), *hosts, host=hosts[index], value=index)
        await finish([trainer.step()])
        return trainer.value

    assert await swarm.together(*map(run, range(4))) == [1.5] * 4


@simulated
async def test_weight_zero_sends_nothing_and_all_zero_changes_nothing(world):
    a, b, c = trainers = await start_trainers(world, 3, each={2: {"client_mode": True}})
    await average(trainers, weight=0)
    assert (a.value, b.value, c.value, a.report.total_weight) == (1, 2, 3, 0)
    c.fill(float("nan"))
    await finish([a.step(), b.step(weight=3), c.step(weight=0)])
    assert (a.value, b.value, c.value) == (1.75, 1.75, 1.75)
    assert not c.report.bytes_sent


@simulated
async def test_alpha_moves_part_of_the_way(world):
    a, b = trainers = await start_trainers(world, 2, averaging_alpha=0.5)
    await average(trainers)
    assert (a.value, b.value) == (1.25, 1.75)


@simulated
async def test_clients_average_through_an_auxiliary_peer(world):
    each = {0: {"client": True}, 1: {"client_mode": True}, 2: {"auxiliary": True}}
    a, b, helper = trainers = await start_trainers(world, 3, each)
    results = await average(trainers)
    assert (a.value, b.value, helper.value) == (1.5, 1.5, 3)
    assert all(set(result) == {a.id, b.id, helper.id} for result in results)
    assert set(a.report.bytes_sent) == {helper.id}


@simulated
async def test_two_peers_behind_nat_average_with_one_that_is_dialable(world):
    trainers = await start_trainers(world, 3, {index: {"host": world.add_host(dialable=False)} for index in (0, 1)})
    await average(trainers)
    assert [trainer.value for trainer in trainers] == [2] * 3


@simulated
async def test_among_clients_the_error_says_that_a_group_needs_another_peer(world):
    trainers = await start_trainers(world, 2, client=True)
    with pytest.raises(MatchmakingException, match="needs one peer that isn't in client mode"):
        await average(trainers, within=6, timeout=5)


@simulated
async def test_a_lone_peer_waits_and_says_so(world, caplog):
    (a,) = await start_trainers(world, 1)
    control = a.step()
    await trio.sleep(30)
    assert caplog.text.count("no other live peer has this prefix or run_id") == 3
    b = await start_trainer(world, "b", world.seed_peer, value=3)
    await finish([control, b.step()])
    assert a.value == b.value == 2


@pytest.mark.parametrize("client", [False, True])
@simulated
async def test_a_group_of_one_is_allowed_on_request(world, client):
    (a,) = await start_trainers(world, 1, min_group_size=1, client=client)
    for _ in range(2):
        assert await average([a]) == [{a.id: "a"}]
    assert a.value == 1


@simulated
async def test_a_timeout_names_who_is_missing(world):
    a, _ = await start_trainers(world, 2)
    with pytest.raises(MatchmakingException, match=r"no group within 3 s.*no step yet from b") as caught:
        await average([a], timeout=3)
    assert named(caught.value.report) == {"b": "straggler"}


@simulated
async def test_a_group_closes_before_its_earliest_deadline(world):
    a, b, _ = trainers = await start_trainers(world, 3)
    await average(trainers)
    assert await finish([a.step(timeout=4), b.step()]) < 4
    assert named(a.report) == {"c": "straggler"}


@simulated
async def test_expected_peers_holds_the_first_round(world):
    a, b = await start_trainers(world, 2, expected_peers=3)
    controls = [a.step(), b.step()]
    await trio.sleep(55)
    c = await start_trainer(world, "c", world.seed_peer, value=3, expected_peers=3)
    await trio.sleep(20)
    await finish([*controls, c.step()])
    assert a.value == c.value == 2


@pytest.mark.parametrize(("timeout", "seconds"), [(None, 30), (10, 9)])
@simulated
async def test_expected_peers_are_awaited_as_long_as_stragglers_and_once(world, caplog, timeout, seconds):
    a, b = await start_trainers(world, 2, expected_peers=3, straggler_timeout=30)
    assert await finish([a.step(timeout=timeout), b.step()], 40) == pytest.approx(seconds, abs=0.9)
    assert a.value == b.value == 1.5
    assert await finish([a.step(), b.step()]) < 1
    assert caplog.text.count("goes on, though only 2 of the 3 expected peers have come") == 2


@simulated
async def test_a_scheduled_time_holds_the_group_open(world):
    a, b, c = await start_trainers(world, 3)
    controls = [a.step(delay=20), b.step(delay=20)]
    await trio.sleep(15)
    await finish([*controls, c.step()], within=1)
    assert a.value == 2


@simulated
async def test_tensors_and_weight_are_read_only_after_the_trigger(world):
    a, b = await start_trainers(world, 2)
    first = a.step(require_trigger=True, timeout=5)
    await trio.sleep(1)
    assert first.stage is AveragingStage.LOOKING_FOR_GROUP
    second = b.step(require_trigger=True, timeout=5)
    await trio.sleep(100)  # the group is found, so the timeout is met
    assert first.stage is second.stage is AveragingStage.AWAITING_TRIGGER
    first.allow_allreduce()
    await trio.sleep(20)
    assert (first.stage, first.began_allreduce, second.began_allreduce) == (
        AveragingStage.RUNNING_ALLREDUCE,
        True,
        False,
    )
    b.fill(5)
    second.weight = 3
    second.allow_allreduce()
    await finish([first, second], within=0.2)
    assert (a.value, b.value, first.stage) == (4, 4, AveragingStage.FINISHED)


@simulated
async def test_steps_of_one_peer_run_in_turn(world):
    a, b = await start_trainers(world, 2)
    controls = []
    for number in range(3):
        controls.append(a.step(number))
        await trio.sleep(0.01)
    for number in range(3):
        await finish([theirs := b.step()])
        assert theirs.result()[a.id] == number


@simulated
async def test_several_prefixes_share_a_dht(world):
    one = await swarm.start(world)
    peers = [one, await swarm.start(world, one)]
    trainers = [
        await add_averager(peer, prefix, [torch.full((8,), float(scale * index))], prefix=prefix)
        for prefix, scale in (("x", 1), ("y", 10))
        for index, peer in enumerate(peers)
    ]
    await average(trainers)
    assert [trainer.value for trainer in trainers] == [0.5, 0.5, 5, 5]
    with pytest.raises(ValueError, match="already has an averager with the prefix 'x'"):
        await add_averager(one, "again", [], prefix="x")


@simulated
async def test_a_roster_larger_than_the_target_forms_several_groups(world):
    trainers = await start_trainers(world, 8, target_group_size=3)
    results = await average(trainers)
    assert sorted(map(len, results)) == [2, 2, 3, 3, 3, 3, 3, 3]
    assert sum(trainer.value for trainer in trainers) == pytest.approx(36)


@pytest.mark.parametrize(("size", "bits", "means"), [(2, 2, [4, 2, 1]), (4, 2, [4, 1])])
@simulated
async def test_a_full_grid_of_group_bits_reaches_the_global_mean_with_one_round_for_each_side(world, size, bits, means):
    count = size << bits
    each = {index: {"initial_group_bits": format(index // size, f"0{bits}b")} for index in range(count)}
    trainers = await start_trainers(world, count, each, target_group_size=size)
    for distinct in means:
        assert {len(result) for result in await average(trainers)} == {size}
        assert len({trainer.value for trainer in trainers}) == distinct
    assert trainers[0].value == (count + 1) / 2


@simulated
async def test_peers_leave_at_once_and_are_named(world):
    a, b, c, d = trainers = await start_trainers(world, 4)
    await average(trainers)
    for leaver, stayers in ((a, [b, c, d]), (d, [b, c])):
        start = trio.current_time()
        await leaver.process.exit(1)
        assert trio.current_time() - start < 0.5
        await average(stayers, within=1)
        assert named(b.report) == named(c.report) == {leaver.name: "left"}
    start = trio.current_time()
    await swarm.together(b.process.exit(), c.process.exit())
    assert trio.current_time() - start < 1


@simulated
async def test_shutdown_ends_a_waiting_step(world):
    (a,) = await start_trainers(world, 1)
    control = a.step()
    await until(lambda: control.stage is AveragingStage.LOOKING_FOR_GROUP, 1)
    await a.process.exit()
    with pytest.raises(MatchmakingException, match="shut down"):
        control.result(0)


@simulated
async def test_steps_keep_their_order_and_one_too_many_is_refused(world, monkeypatch):
    monkeypatch.setattr("p2pavg.averaging.engine.MAX_PENDING_STEPS", 3)
    (lone,) = await start_trainers(world, 1, min_group_size=1)
    controls = []
    for _ in range(4):
        controls.append(lone.step(require_trigger=True))
        await trio.sleep(0.1)
    assert "3 earlier steps are still pending" in str(controls.pop().exception(0))
    controls.pop().cancel()
    controls.append(lone.step())
    for index, control in enumerate(controls[:2]):
        await trio.sleep(10)
        assert [each.done() for each in controls] == [at < index for at in range(3)]
        control.allow_allreduce()
    await finish(controls)
    assert [list(each.result(0)) for each in controls] == [[lone.id]] * 3

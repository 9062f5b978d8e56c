"""A sample of the campaign that scripts/campaign simulate runs, and the proof that it has teeth."""

import functools

import pytest

from tests.sim.campaign import run_seed, run_training_seed
from tests.sim.chaos import chaos
from tests.sim.islands import islands
from tests.sim.ledger import BrokenPromiseError
from tests.sim.mutations import MUTATIONS
from tests.sim.world import simulate

DEATH_IN_COMMIT = functools.partial(chaos, size=4, aim=("kill", "deciding"))


@pytest.mark.parametrize("seed", [*range(20), 7889])  # the last has a latecomer whom two aborts named
def test_the_promises_hold(seed):
    assert run_seed(seed)["rounds"] > 0


# In 311 one peer has nothing for a closing round, just after a partition. 5096 has a chain of short waits.
@pytest.mark.parametrize("seed", [*range(8), 311, 5096])
def test_the_promises_of_a_training_run_hold(seed):
    assert run_training_seed(seed)["rounds"] > 0


def test_a_seed_replays_exactly():
    def history():
        calls = simulate(chaos, 7).ledger.calls
        return [(call.trainer.name, call.began, call.ended, call.report and call.report.round_id) for call in calls]

    assert history() == history()


@pytest.mark.parametrize(
    ("rule", "scenario", "promise", "first_seed"),
    [
        ("meet", functools.partial(islands, size=12), "one network", 0),
        ("ready-from-all", DEATH_IN_COMMIT, "all or nothing", 73),
        ("hold", DEATH_IN_COMMIT, "all or nothing", 0),
        ("tell", DEATH_IN_COMMIT, "all or nothing", 0),
        ("await", DEATH_IN_COMMIT, "all or nothing", 5),
        ("one-sequence", functools.partial(chaos, size=5, aim=("jump", "any"), tardy=0.4), "one sequence", 8),
    ],
)
def test_the_simulation_catches_the_removal_of_a_rule(monkeypatch, rule, scenario, promise, first_seed):
    """The search starts at a seed that is known to show it, and goes on in case a change has moved that."""

    def fails(seed):
        try:
            simulate(scenario, seed, limit=3600)
        except BrokenPromiseError as error:
            return promise in str(error)
        return False

    with monkeypatch.context() as patch:
        patch.setattr(*MUTATIONS[rule])
        seed = next(filter(fails, range(first_seed, first_seed + 100)), None)
    assert seed is not None
    simulate(scenario, seed, limit=3600)  # with the rule back, the same seed passes

"""Each rule of a training run has a scenario that fails without it. The scenarios pass with it in their own files."""

import inspect
import math
from functools import partial

import pytest

from p2pavg import AllreduceException
from tests.optim import test_bad_numbers as numbers
from tests.optim import test_broken_peers as peers
from tests.optim import test_guards as guards
from tests.optim import test_lost_work as work
from tests.seed import test_keeping as keeping
from tests.seed import test_life as life
from tests.sim.mutations import MUTATIONS

BAD_VALUE = numbers.test_a_nan_or_a_huge_value_is_named_and_its_peer_takes_the_shared_parameters
BROKEN = guards.test_a_broken_trainer_costs_little_and_is_named_on_all_peers
DIFFERENT = guards.test_an_honest_trainer_that_differs_is_left_alone
FLIPPED = life.test_a_reader_never_gets_a_bit_that_a_seeds_disk_has_flipped
ORPHAN = keeping.test_a_newcomer_whose_only_donor_dies_in_its_download_waits
SCENARIOS = {
    "samples-first": work.test_a_long_solo_checkpoint_resumes_just_after_fresh_peers_have_an_epoch,
    "stepped-first": work.test_a_process_that_only_loads_and_saves_starts_first,
    "unrelated-runs": work.test_unrelated_runs_overwrite_nothing,
    "absurd-batch": work.test_a_checkpoint_that_leads_only_through_its_batch_size_raises,
    "say-what-is-dropped": work.test_a_peer_that_resumes_an_earlier_epoch_of_the_run_drops_nothing,
    "most-of-the-weight": work.test_a_peer_with_nearly_all_the_weight_is_named_once,
    "stake": work.test_three_misconfigured_newcomers_raise_and_two_trainers_go_on,
    "model-digest": work.test_a_resume_in_mid_epoch_that_forgets_the_model_takes_the_shared_parameters,
    "idle-once": peers.test_an_idle_peer_that_has_the_state_is_awaited_once,
    "no-extension": peers.test_newcomers_that_keep_crashing_never_extend_a_wait,
    "bench": peers.test_a_hung_trainer_is_awaited_once_and_again_when_it_has_stepped,
    "two-strikes": peers.test_a_trainer_that_hangs_after_every_step_is_benched,
    "slow-come-when-called": peers.test_a_slow_peer_misses_one_round_and_then_comes_with_the_steps_that_it_has,
    "vanished": peers.test_a_vanished_host_isnt_awaited_like_a_frozen_process,
    "path-check": partial(peers.test_a_path_that_drops_large_packets_costs_the_others_once, peers=3, index=2),
    "keep-the-means": peers.test_a_download_survives_a_donor_that_dies_after_a_round,
    "give-way": peers.test_two_optimizers_of_one_loop_that_wait_for_each_other_give_way,
    "nan": partial(BAD_VALUE, value=math.nan),
    "wild": partial(BAD_VALUE, value=1e30),
    "norm-for-each-step": numbers.test_an_update_is_not_wild_for_having_many_more_steps,
    "recent-norms": numbers.test_a_usual_update_is_not_wild_beside_a_peer_that_has_stopped_learning,
    "median-norms": guards.test_one_of_two_that_diverges_slowly_cant_raise_its_own_limit,
    "clip": partial(BROKEN, flaw=guards.diverges_slowly, inner="SGD"),
    "yielding": partial(DIFFERENT, difference=guards.other_labels, inner="SGD"),
    "dead-end": numbers.test_a_run_with_no_finite_update_raises_after_three_epochs,
    "finite-checkpoint": numbers.test_a_checkpoint_with_a_nan_in_its_outer_momentum_is_refused,
    "finite-download": numbers.test_a_state_with_a_nan_is_never_taken,
    "barred": keeping.test_a_fresh_trainer_waits_for_a_lost_run_says_why_and_raises,
    "heard-lineages": partial(ORPHAN, in_the_dht=False),
    "handover": keeping.test_a_trainer_that_leaves_hands_nothing_over_while_another_stays,
    "forks-give-way": keeping.test_a_fork_has_its_checkpoints_step_and_ledger_and_later_forks_follow_it,
    "finished-is-cleared": keeping.test_a_finished_run_is_trained_further_with_one_warning_and_is_then_not_finished,
    "checked-when-served": partial(FLIPPED, damaged="2.weight"),
}


@pytest.mark.parametrize("rule", SCENARIOS)
def test_a_scenario_fails_without_its_rule(request, monkeypatch, one_thread, rule):
    scenario = SCENARIOS[rule]
    wanted = inspect.signature(scenario).parameters
    fixtures = {each: request.getfixturevalue(each) for each in ("caplog", "monkeypatch", "tmp_path") if each in wanted}
    monkeypatch.setattr(*MUTATIONS[rule])
    with pytest.raises((AssertionError, AllreduceException, pytest.fail.Exception)):
        scenario(**fixtures)

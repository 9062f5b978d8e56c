import pytest

from p2pavg.run.step_times import HABIT_SECONDS, SPEED_SECONDS, Place, StepTimes


class Loop:
    def __init__(self):
        self.times, self.now, self.steps = StepTimes(), 0.0, 1
        self.times.on_first_step(0.0)

    def run(self, steps, seconds, wait=0.0):
        self.now += wait
        for _ in range(steps):
            self.now += seconds
            self.times.on_steps(Place(self.steps, self.steps), 1, 8, seconds, self.now)
            self.steps += 1
        return self

    @property
    def due(self):
        return self.times.due_pause(Place(self.steps, self.steps))


@pytest.mark.parametrize("seconds", [0.01, 1, 30])
def test_a_speed_is_steady_between_steps_falls_to_nothing_without_them_and_is_back_at_once(seconds):
    loop = Loop().run(int(60 / seconds) + 3, seconds)
    assert [loop.times.speed(loop.now + at * seconds) for at in (0, 0.9)] == pytest.approx([8 / seconds] * 2, rel=0.02)
    assert loop.times.speed(loop.now + seconds + SPEED_SECONDS + 0.1) == 0
    loop.run(int(SPEED_SECONDS / seconds) + 2, seconds, wait=600)
    assert loop.times.speed(loop.now) == pytest.approx(8 / seconds, rel=0.02)


@pytest.mark.parametrize("before", [3, 100])
def test_one_pause_moves_no_pace(before):
    loop = Loop().run(before, 0.25).run(1, 100)
    assert (loop.times.pace, loop.times.slowed) == (0.25, None)


def test_it_has_slowed_from_its_first_slow_step_until_it_recovers_or_that_is_its_habit():
    loop = Loop().run(40, 1)
    for _ in range(2):
        began = loop.now
        assert loop.run(100, 5).times.slowed == (pytest.approx(began, abs=1), 1)
        assert loop.run(9, 1).times.slowed is None
    assert loop.run(int(HABIT_SECONDS / 5) + 20, 5).times.slowed is None


def test_only_a_regular_pause_is_due():
    loop = Loop().run(99, 1)
    assert loop.due == 0
    loop.run(1, 25).run(36, 1)
    assert loop.due == 0
    loop.run(1, 300).run(62, 1)
    assert (loop.steps, loop.due) == (200, 25)
    loop.run(1, 26).run(98, 1)
    assert [loop.due, loop.run(1, 1).due] == [0, 26]

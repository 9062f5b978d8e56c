"""Who takes part in the demo, and when each comes and goes."""

from __future__ import annotations

from dataclasses import dataclass

from p2pavg.cli.demo.data import Corpus

PEERS = 4  # at a time
TRAINERS = [f"trainer-{number}" for number in range(2 * PEERS + 1)]
FIRST, LATECOMER, SUCCESSORS = TRAINERS[:PEERS], TRAINERS[PEERS], TRAINERS[PEERS + 1 :]
VICTIM, SEED, ALONE = FIRST[0], "seed", "one machine"
MIN_ROUNDS = 4  # with fewer, the first trainers stay to the end


@dataclass(frozen=True)
class Plan:
    corpus: Corpus
    rounds: int
    inner_steps: int

    @property
    def steps(self) -> int:
        return self.rounds * self.inner_steps

    @property
    def has_mishaps(self) -> bool:
        return self.rounds >= MIN_ROUNDS

    @property
    def latecomer_round(self) -> int:
        """It is started after this one."""
        return max(self.rounds * 2 // 5, self.rounds // 4 + 1)

    def last_step(self, name: str) -> int:
        if name in SUCCESSORS or not self.has_mishaps:
            return self.steps
        if name == VICTIM:
            return self.rounds // 4 * self.inner_steps + (self.inner_steps + 1) // 2  # in the middle of a round
        return (self.rounds - self.rounds // 3) * self.inner_steps

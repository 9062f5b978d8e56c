"""What a process that watches carries from one crawl to the next: the peers, who has left, and the runs' history."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from p2pavg.diagnose.crawl import Crawl
from p2pavg.diagnose.diagnosis import Survey, analyse
from p2pavg.diagnose.history import History
from p2pavg.diagnose.model import Diagnosis
from p2pavg.diagnose.probes import Probes


class Monitor:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey  # for the next crawl
        self._history = History()
        self._last: Diagnosis | None = None

    def absorb(self, crawl: Crawl, probes: Probes | None) -> Diagnosis:
        """A crawl that reaches nobody may be this machine's fault, so it makes the monitor forget nobody."""
        diagnosis = analyse(crawl, probes, self._last)
        if answerers := crawl.answerers():
            self.survey, self._last = dataclasses.replace(self.survey, known=answerers), diagnosis
        self._history.add(diagnosis)
        return replace(diagnosis, history=self._history.runs())

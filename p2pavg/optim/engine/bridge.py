"""The way from the trainer's thread to its driver. The simulator replaces it with one that needs no thread."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from p2pavg.dht import DHT
from p2pavg.dht.dht import check_dht
from p2pavg.errors import ShutdownError
from p2pavg.optim.engine.config import RunConfig
from p2pavg.optim.engine.driver import Driver, open_driver
from p2pavg.optim.replica.replica import Replica
from p2pavg.run.events import Asked, Order
from p2pavg.run.run import Outlook
from p2pavg.runtime import Future
from p2pavg.service import Background, Service


class Bridge(Background[Driver]):
    def __init__(self, dht: DHT, config: RunConfig, replica: Replica) -> None:
        check_dht(dht)
        self._service = Service(
            "optimizer",
            lambda: open_driver(dht._service.wait(), config, replica),
            stop_timeout=config.settings.shutdown_timeout,
            parent=dht._service,
        )
        self.run_in_background()
        self._driver = self._service.wait()

    @property
    def outlook(self) -> Outlook:
        return self._driver.outlook

    def tell(self, call: Callable[[Driver], object]) -> None:
        """It doesn't wait, and does nothing after a shutdown."""
        with contextlib.suppress(ShutdownError):
            self._service.call_soon(call, self._driver)

    def ask(self, question: Asked) -> Future[Order]:
        """Cancelling the future withdraws the question."""
        return self._service.submit(lambda driver: driver.ask(question))

    def take_slot(self) -> Future[int]:
        return self._service.submit(Driver.take_slot)

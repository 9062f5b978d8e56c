"""The way from the trainer's thread to its driver. The simulator replaces it with one that needs no thread."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from p2pavg.dht import DHT
from p2pavg.dht.dht import check_dht
from p2pavg.errors import ShutdownError
from p2pavg.locks import SafeLock
from p2pavg.optim.engine.config import RunConfig
from p2pavg.optim.engine.driver import Driver, open_driver
from p2pavg.optim.replica.replica import Replica
from p2pavg.progress import transfer_bar
from p2pavg.run.events import Asked, Order
from p2pavg.run.run import Outlook
from p2pavg.runtime import Future, wait_until_done
from p2pavg.service import Background, Service, unwinding_error

logger = logging.getLogger(__name__)

BAR_SECONDS = 0.25


class Bridge(Background[Driver]):
    def __init__(self, dht: DHT, config: RunConfig, replica: Replica) -> None:
        check_dht(dht)
        self._run_id, self._errands = config.rules.run_id, replica.errands
        self._handover: Future[None] | None = None
        self._lock = SafeLock()
        self._service = Service(
            "optimizer",
            lambda: open_driver(dht._service.wait(), config, replica),
            stop_timeout=config.settings.shutdown_timeout,
            parent=dht._service,
            before_stop=self._hand_over,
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

    def leave(self) -> None:
        """A shutdown for another thread than the trainer's, which may be making its own."""
        with contextlib.suppress(ShutdownError):
            wait_until_done(self._begin_handover())
        self.shutdown()

    def _begin_handover(self) -> Future[None]:
        with self._lock:
            self._handover = self._handover or self._service.submit(Driver.hand_over)
            return self._handover

    def _hand_over(self) -> None:
        """Ctrl-C skips only this, since what follows in the trainer's program may be to save the model."""
        if error := unwinding_error():
            self.tell(lambda driver: driver.on_failure(error))
        with contextlib.suppress(ShutdownError):
            done = self._begin_handover()
            try:
                with transfer_bar("Handing over (Ctrl-C skips)") as show:
                    while not wait_until_done(done, BAR_SECONDS):
                        self._errands.serve()
                        if (driver := self._service.value) and (recipients := driver.recipients):
                            show(recipients.transfer.arrived, recipients.transfer.total)
                if not done.cancelled():
                    done.result()
            except KeyboardInterrupt:
                logger.warning(
                    "Run %r, the handover was skipped. `p2pavg runs` shows what the seeds have", self._run_id
                )
            finally:
                done.cancel()
                self._errands.close()

"""How the ranks of a site act as one. The first talks to the swarm, and the others do what it tells them.

1. In each of the trainer's calls the first rank runs an action, and the others follow its letters until that ends. It
   writes at every tick, so they give up only on one that has been silent for the process group's timeout.
2. Signal handlers run on every rank while it waits, and may use collectives. So the ranks change their state only
   `together`, with all handlers deferred. One that is late for that may be in a handler which awaits the others, so
   they let theirs run before they try again.
3. Each rank has a worker for what the network thread needs, whatever its trainer is doing.
4. A rank that dies, fails or stays silent ends the site. The first rank then leaves the run, and all name that rank.
5. An exception may take one rank out of a call that another hasn't entered, or has ended. So calls have names. A later
   rank follows one that isn't its own to the end, and goes on waiting. A `REPAIR` needs no partner.
6. Where the ranks share the state, a later one that shuts down waits until the first has handed that over.
"""

from __future__ import annotations

import contextlib
import logging
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, TypeVar

from p2pavg.errors import P2PAvgError, ShutdownError
from p2pavg.locks import signals_deferred
from p2pavg.matchmaking.report import AllreduceException
from p2pavg.optim.site.group import Group
from p2pavg.optim.site.lines import RankError
from p2pavg.reminders import REMINDER_SECONDS
from p2pavg.runtime import Future, wait_until_done
from p2pavg.service import unwinding_error

T = TypeVar("T")
logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
POLL_SECONDS = 0.02
MOST_PATIENCE = 8.0  # with a rank that is late for rule 2
BEGIN, REPAIR = "begin", "repair"  # the names of a first call, and of that which follows one that was broken off
NOTICE_SECONDS = 1.0  # in which the lines tell whose death has broken a collective


class Crew:
    """Of one process."""

    rank, size = 0, 1  # in its group
    end: str | None = None  # why the site has ended

    def __init__(self) -> None:
        self.on_wait: list[Callable[[], None]] = []  # at each tick that the first rank waits in vain
        # The run. It is told of any fault, and whether the ranks' workers are all still there.
        self.leave: Callable[[str | None, bool], None] = lambda *_: None

    def offer(self, *methods: Callable[..., Any]) -> None:
        """Every rank offers its own, for the first to call on all."""

    def start(self, shutdown: Callable[[], None]) -> None:
        """Once all is offered."""

    def close(self, *, is_needed: bool) -> None:
        """`is_needed` is for a handover."""

    def run(self, action: Callable[[], T | None], name: str = "") -> T | None:
        """Every rank calls this. The first runs `action`, and all get its result."""
        return action()

    # Between two `run`s

    def announce(self, value: object) -> None:
        """Every rank calls it as often, and the first one's value counts."""

    def hear(self) -> Any:
        """A later rank waits for that value."""

    # For `action`

    def tick(self) -> None:
        """Now and then while it works."""

    def wait(self, future: Future[T]) -> T:
        """Ctrl-C cancels the future."""
        try:
            while not self._is_done(future):
                self.tick()
                for each in self.on_wait:
                    each()
            return future.result()
        finally:
            future.cancel()

    def _is_done(self, future: Future[Any]) -> bool:
        return wait_until_done(future, TICK_SECONDS)

    def together(self) -> contextlib.AbstractContextManager[None]:
        """No rank runs a signal handler in this block."""
        return signals_deferred()

    def each(self, method: Callable[..., T], *args: object, **only_here: object) -> list[T]:
        """Every rank's trainer calls its own, which may make collectives."""
        return [method(*args, **only_here)]

    # For any thread of the first rank. They raise RankError.

    def on_workers(self, method: Callable[..., T], args: Mapping[int, Sequence[object]]) -> list[T]:
        """On each of those ranks at once, with its own arguments."""
        return [method(*each) for each in args.values()]

    def on_all_workers(self, method: Callable[..., T], *args: object) -> list[T]:
        return self.on_workers(method, dict.fromkeys(range(self.size), args))

    def tell_workers(self, method: Callable[..., object], *args: object) -> None:
        """The later ranks'. It neither waits nor raises."""


class _Letter(Enum):
    TICK = 0
    HOLD = 1
    RELEASE = 2
    CALL = 3
    RESULT = 4
    FAILURE = 5
    INTERRUPT = 6
    ANSWER = 7  # from a later rank


def _portable(error: SystemExit) -> object:
    """Of its own class if that can travel, since a handler for it may make collectives."""
    try:
        return pickle.loads(pickle.dumps(error))  # noqa: S301 - this process's own
    except Exception:
        return SystemExit(error.code if isinstance(error.code, int | None) else str(error.code))


class GroupCrew(Crew):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.rank, self.size = group.rank, len(group.ranks)
        self._group, self._lines, self._later = group, group.connect(), range(1, self.size)
        self._methods: dict[str, Callable[..., Any]] = {}
        self._closed = self._is_together = self._fault = False
        self._call_name = ""
        self._broken_off: str | None = None  # the call that a later rank has left before its end
        self._unread: list[tuple[str, tuple[Any, ...]]] = []  # at most one
        self._asked = self._served = 0  # letters that wanted an answer, and requests
        self._ticked = group.now()
        self._announcements = 0  # since the last such letter
        self._announced: tuple[tuple[int, int], Any] = (0, 0), None
        self.offer(self._hear_of_end, self._leave, self._note_announcement)

    def offer(self, *methods: Callable[..., Any]) -> None:
        self._methods |= {each.__qualname__: each for each in methods}

    def start(self, shutdown: Callable[[], None]) -> None:
        self._lines.start(self._serve, self._on_line_end, shutdown)

    def run(self, action: Callable[[], T | None], name: str = "") -> T | None:
        if self.rank:
            followed: T | None = self._follow(name)
            return followed
        outer, self._call_name = self._call_name, name  # a signal's handler may make a call inside another
        try:
            return self._lead(action)
        finally:
            self._call_name = outer

    def _lead(self, action: Callable[[], T | None]) -> T | None:
        try:
            self._check()
            result = action()
        except Exception as error:
            has_ended = self.end and isinstance(error, ShutdownError | AllreduceException)
            self._write(_Letter.FAILURE, f"{type(error).__name__}: {error}")
            if has_ended:
                self._check()
            raise
        except BaseException as error:
            self._write(_Letter.INTERRUPT, _portable(error) if isinstance(error, SystemExit) else None)
            raise
        self._write(_Letter.RESULT, result)
        return result

    def _name(self, rank: int) -> str:
        return f"rank {self._group.ranks[rank]}"

    def _check(self) -> None:
        if self._closed:
            raise ShutdownError("the optimizer was shut down") from None
        if self.end:
            raise RankError(f"the site has ended, since its {self.end}") from None

    def _call(self, method: Callable[..., T], *args: object, **only_here: object) -> T:
        try:
            return method(*args, **only_here)
        except Exception as error:
            if isinstance(error, RuntimeError):  # as a collective raises
                self._group.sleep(0 if self.end else NOTICE_SECONDS)
                self._check()
            self._lose(f"{self._name(self.rank)} failed: {error!r}")
            raise

    # Between two `run`s

    def announce(self, value: object) -> None:
        self._announcements += 1
        if not self.rank:
            self.tell_workers(self._note_announcement, (self._asked, self._announcements), value)

    def _note_announcement(self, number: tuple[int, int], value: object) -> None:
        self._announced = number, value

    def hear(self) -> Any:
        seconds = self._group.timeout
        while self._announced[0] < (self._asked, self._announcements):
            if (seconds := seconds - POLL_SECONDS) < 0:
                raise RankError(f"{self._silence(0)}. All ranks have to load a distributed checkpoint")
            self._check()
            self._group.sleep(POLL_SECONDS)
        return self._announced[1]

    # The first rank's trainer

    def _write(self, kind: _Letter, *content: object) -> None:
        self._ticked = self._group.now()
        for rank in self._later:
            self._lines.post(rank, (self._call_name, (kind, *content)))

    def tick(self) -> None:
        self._check()
        if self._group.now() - self._ticked >= TICK_SECONDS:
            self._write(_Letter.TICK)

    def _is_done(self, future: Future[Any]) -> bool:
        return self._group.wait(future, TICK_SECONDS)

    def _ask(self, kind: _Letter, *content: object) -> tuple[int, dict[int, Any]]:
        """The letter's number, and a place for the answers."""
        self._asked, self._announcements = self._asked + 1, 0
        self._write(kind, self._asked, *content)
        return self._asked, {}

    def _collect(self, number: int, answers: dict[int, Any], seconds: float) -> bool:
        """Whether all have answered. It counts ticks, since the time in a signal's handler is nobody's fault."""
        while len(answers) < len(self._later) and seconds > 0:
            self.tick()
            if (taken := self._lines.take(TICK_SECONDS)) is None:
                seconds -= TICK_SECONDS
            elif taken[1][1] == number:
                answers[taken[0]] = taken[1][2]
        return len(answers) == len(self._later)

    def _await(self, number: int, answers: dict[int, Any]) -> None:
        waited, timeout = 0.0, self._group.timeout
        while not self._collect(number, answers, min(REMINDER_SECONDS, timeout - waited)):
            late, waited = min(set(self._later) - answers.keys()), waited + REMINDER_SECONDS
            if waited >= timeout:
                self._lose(self._silence(late))
                self._check()
            logger.warning("This site has waited %.0f s for its %s", waited, self._name(late))

    def _silence(self, rank: int) -> str:
        return f"{self._name(rank)} hasn't answered within {self._group.timeout:g} s"

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        patience = TICK_SECONDS
        while not self._is_together:
            with signals_deferred():
                asked = self._ask(_Letter.HOLD)
                try:
                    if self._collect(*asked, patience):
                        self._is_together = True
                        yield
                        return
                finally:
                    self._is_together = False
                    self._write(_Letter.RELEASE)
            self._await(*asked)
            patience = min(2 * patience, MOST_PATIENCE)
        yield

    def each(self, method: Callable[..., T], *args: object, **only_here: object) -> list[T]:
        with self.together():
            number, answers = self._ask(_Letter.CALL, method.__qualname__, args)
            own = self._call(method, *args, **only_here)
            self._await(number, answers)
        return [own, *(answers[rank] for rank in self._later)]

    # A later rank's trainer

    def _follow(self, own: str) -> Any:
        earlier, self._broken_off = self._broken_off, own
        with contextlib.ExitStack() as holding:
            while True:
                name, letter = self._read()
                if own == REPAIR and name not in (own, earlier):
                    self._unread.append((name, letter))
                    letter, name = (_Letter.RESULT, None), own
                match letter:
                    case (_Letter.TICK,):
                        pass
                    case _Letter.HOLD, number:
                        holding.enter_context(signals_deferred())
                        self._reply(number, None)
                    case (_Letter.RELEASE,):
                        holding.close()
                    case _Letter.CALL, number, method, args:
                        self._reply(number, self._call(self._methods[method], *args))
                    case (_Letter.FAILURE | _Letter.INTERRUPT, _) if name == earlier:
                        earlier = None
                    case kind, value if name == own or (own in (BEGIN, REPAIR) and kind is _Letter.RESULT):
                        self._broken_off = None
                        return self._conclude(kind, value)

    def _conclude(self, kind: _Letter, value: Any) -> Any:
        if kind is not _Letter.RESULT:
            self._group.sleep(TICK_SECONDS)  # for this rank's own signal, whose handler comes first
            if kind is _Letter.INTERRUPT:
                raise value or KeyboardInterrupt(f"{self._name(0)}, which talks to the swarm, was interrupted")
            if self._fault:
                self._check()
            raise AllreduceException(f"{self._name(0)}, which talks to the swarm, failed: {value}")
        return value

    def _reply(self, number: int, value: object) -> None:
        self._asked, self._announcements = number, 0
        self._lines.post(0, (_Letter.ANSWER, number, value))

    def _read(self) -> tuple[str, tuple[Any, ...]]:
        if self._unread:
            return self._unread.pop()
        seconds = self._group.timeout
        while (taken := self._lines.take(0 if self.end else TICK_SECONDS)) is None:
            if (seconds := seconds - TICK_SECONDS) < 0:
                self._lose(self._silence(0))
            self._check()
        letter: tuple[str, tuple[Any, ...]] = taken[1]
        return letter

    # Workers

    def on_workers(self, method: Callable[..., T], args: Mapping[int, Sequence[object]]) -> list[T]:
        asked = {rank: self._lines.ask(rank, (method.__qualname__, each)) for rank, each in args.items() if rank}
        results = {0: method(*args[0])} if 0 in args else {}
        for rank, answer in asked.items():
            try:
                results[rank] = answer.result(self._group.timeout)
            except TimeoutError:
                self._lose(self._silence(rank))
                self._check()
            except RankError as error:
                self._lose(str(error))
                raise
        return [results[rank] for rank in args]

    def tell_workers(self, method: Callable[..., object], *args: object) -> None:
        for rank in self._later:
            self._lines.tell(rank, (method.__qualname__, args))

    def _serve(self, request: tuple[str, Sequence[object]]) -> Any:
        self._served += 1
        try:
            return self._methods[request[0]](*request[1])
        except Exception as error:
            logger.exception("The site's %s failed", self._name(self.rank))
            raise RankError(f"{self._name(self.rank)} failed: {error!r}") from None

    # The end

    def _on_line_end(self, rank: int, died: bool) -> None:
        if died:
            self._lose(f"{self._name(rank)} has died")
        else:
            self._hear_of_end(f"{self._name(rank)} has shut down", is_fault=False)

    def _lose(self, why: str) -> None:
        if self._hear_of_end(why, is_fault=True):
            self._lines.tell(0, (self._leave.__qualname__, (why, True, False)))

    def _hear_of_end(self, why: str, is_fault: bool) -> bool:
        """Return whether it is news."""
        if self.end or self._closed:
            return False
        self.end, self._fault = why, is_fault
        if is_fault:
            logger.error("This site leaves its run, since its %s", why)
            if not self.rank:
                self.tell_workers(self._hear_of_end, why, True)
        return True

    def _leave(self, why: str, is_fault: bool, is_whole: bool) -> None:
        """On the first rank's worker."""
        self._hear_of_end(why, is_fault)
        self.leave(f"its {why}" if is_fault else None, is_whole)

    def close(self, *, is_needed: bool) -> None:
        """One that shuts down in the middle of an exception has failed."""
        was_closed, self._closed = self._closed, True
        error = unwinding_error()
        failed = error is not None and not isinstance(error, P2PAvgError)
        why = f"has raised {type(error).__name__}" if failed else "has shut down"
        try:
            if self.rank and (is_needed or failed) and not (self.end or was_closed):
                self._await_handover(f"{self._name(self.rank)} {why}", failed)
        finally:
            self._lines.close()

    def _await_handover(self, why: str, is_fault: bool) -> None:
        """Ctrl-C skips it, as on the first rank."""
        with contextlib.suppress(KeyboardInterrupt, P2PAvgError):
            done = self._lines.ask(0, (self._leave.__qualname__, (why, is_fault, True)))
            while not done.done():
                served = self._served
                if not self._group.wait(done, self._group.timeout) and served == self._served:
                    return

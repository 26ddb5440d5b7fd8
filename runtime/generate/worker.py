"""The one thread that runs a model for its sessions: questions first, and between them, work ahead."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from typing import Generic, Protocol, TypeVar

from deixis.runtime.backends.runner import Interrupted, Runner
from deixis.runtime.generate.answer import OnText
from deixis.runtime.generate.prefix_cache import PrefixCache

Result = TypeVar("Result")


class Reply(Generic[Result]):
    """An answer on its way. Iterate for its text as it comes. It runs to its end whether you read or not."""

    def __init__(self, job: Callable[[OnText], Result]) -> None:
        self._job, self._cancelled = job, False
        self._pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.future: Future[Result] = Future()

    def __iter__(self) -> Iterator[str]:
        try:
            while (piece := self.next_piece()) is not None:
                yield piece
        finally:
            self.cancel()

    def next_piece(self) -> str | None:
        """None at the end. It raises what the answer raised."""
        if (piece := self._pieces.get()) is None:
            self._pieces.put(None)
            self.result()
        return piece

    def result(self, timeout: float | None = None) -> Result:
        return self.future.result(timeout)

    def cancel(self) -> None:
        """It stops at its next token. That does nothing to one that has ended."""
        self._cancelled = True

    def run(self) -> None:
        try:
            self._emit("")
            self.future.set_result(self._job(self._emit))
        except Exception as error:  # It is raised again in the thread that asked.
            self.future.set_exception(error)
        finally:
            if not self.future.done():  # Ctrl-C came to a thread that had given way to it.
                self.future.set_exception(CancelledError())
            del self._job
            self._pieces.put(None)

    def _emit(self, piece: str) -> None:
        if self._cancelled:
            raise CancelledError
        if piece:
            self._pieces.put(piece)


class Client(Protocol):
    @property
    def sound(self) -> bool: ...

    def cache(self) -> PrefixCache | None:
        """The one that its next question will need."""

    def work(self) -> bool:
        """One short step of work ahead. False if there was none to do. It raises only `Interrupted`."""


class Worker:
    """Its thread runs only while there is work. Any other thread that uses the model takes a `turn`."""

    def __init__(self, runner: Runner) -> None:
        self._lock, self._runner, self._queueing = threading.RLock(), runner, 0
        self.front: Client | None = None
        """The one whose frames are prefilled ahead."""
        self._changed = threading.Condition()
        self._urgent: deque[Callable[[], None]] = deque()
        self._replies: deque[Callable[[], None]] = deque()
        self._clients: deque[Client] = deque()
        self._running = False
        self._may_interrupt: Callable[[], bool] | None = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._changed:
            self._queueing += 1
        try:
            with self._lock:
                yield
        finally:
            with self._changed:
                self._queueing -= 1
                self._changed.notify_all()

    def submit(self, job: Callable[[OnText], Result], urgent: bool = False) -> Reply[Result]:
        """An `urgent` job goes before the others, and into any pause that one of them makes."""
        reply = Reply(job)
        with self._changed:
            (self._urgent if urgent else self._replies).append(reply.run)
            if self._may_interrupt is not None and self._may_interrupt():
                self._runner.interrupt(True)
            self._start()
        return reply

    def give_way(self) -> None:
        """For long work during a turn: it runs the urgent jobs that are waiting now."""
        for _ in range(len(self._urgent)):
            self._urgent.popleft()()

    @contextmanager
    def interruptible(self, allowed: Callable[[], bool]) -> Iterator[None]:
        """For a client's work that a question can do without. `allowed` is asked as each one comes."""
        with self._changed:
            self._may_interrupt = allowed
            if (self._urgent or self._replies) and allowed():
                self._runner.interrupt(True)
        try:
            yield
        finally:
            with self._changed:
                self._may_interrupt = None
                self._runner.interrupt(False)

    def wake(self, client: Client) -> None:
        with self._changed:
            if client not in self._clients:
                self._clients.append(client)
            self._start()

    def wait(self, timeout: float | None = None) -> bool:
        """Until there is nothing left to do."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._running, timeout)

    def _start(self) -> None:
        if not self._running:
            self._running = True
            # Not a daemon, whoever starts it: ending the process inside a runtime would abort it.
            threading.Thread(target=self._run, name="deixis-model", daemon=False).start()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._queueing)
            with self._lock:
                self.give_way()  # Only those that are waiting now, or a run of them would starve the others.
                with self._changed:
                    if not (self._urgent or self._replies or self._clients):
                        self._running = False
                        self._changed.notify_all()
                        return
                    reply = self._replies.popleft() if self._replies else None
                    client = None if reply or self._urgent else self._clients.popleft()
                if reply is not None:
                    reply()
                elif client is not None:
                    self._work_ahead(client)

    def _work_ahead(self, client: Client) -> None:
        more = True
        with suppress(Interrupted):
            more = client.work()
        if more:
            self.wake(client)

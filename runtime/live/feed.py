"""A thread that reads a source as fast as it comes, so that no frame grows old in a queue."""

import threading
import time
from contextlib import closing
from typing import Any, Literal

from deixis.errors import InputError
from deixis.runtime.live.session import Session
from deixis.runtime.live.sources import Source

State = Literal["connecting", "live", "stalled", "ended"]
STALL = 2.0
_RETRY = 1.0


class Feed:
    """A source that fails is opened again, and after a stall the window starts afresh.

    Entering waits for the first frame, and raises if there is none.
    """

    def __init__(self, source: Source, session: Session) -> None:
        self._source, self._session = source, session
        self._stop, self._begun = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="deixis-source", daemon=True)
        self._last: float | None = None
        self.error: Exception | None = None
        """Why it last failed."""
        self.recoveries = 0

    def __enter__(self) -> "Feed":
        self._thread.start()
        try:
            self._begun.wait()
        finally:
            if self._last is None:
                self._stop.set()
        if self._last is None:
            raise self.error or InputError(f"No picture came from {self._source.name}.")
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop.set()
        self._thread.join(STALL)  # A stuck driver is not waited for.

    @property
    def state(self) -> State:
        if self._last is None:
            return "connecting"
        if not self._thread.is_alive():
            return "ended"
        return "stalled" if self._source.endless and time.monotonic() - self._last > STALL else "live"

    def _run(self) -> None:
        try:
            while self._session.sound:
                self._read()
                if self._last is None or not self._source.endless or self._stop.wait(_RETRY):
                    return
        finally:
            self._begun.set()

    def _read(self) -> None:
        try:
            with closing(self._source.open()) as pictures:
                for picture in pictures:
                    if self._stop.is_set():
                        return
                    if self.state == "stalled":
                        self._session.restart()
                        self.recoveries += 1
                    self._session.push(picture)
                    self._last, self.error = time.monotonic(), None
                    self._begun.set()
        except Exception as error:  # It is shown as the reason for the stall.
            self.error = error

"""The worker's part, for a program that has no worker: summaries, sweeps and expiry."""

import logging
import threading
import time
import weakref
from collections.abc import Iterable
from typing import get_args

from turnkeep.core import worker
from turnkeep.core.backend import Backend
from turnkeep.core.storage.jobs import Kind
from turnkeep.errors import TurnkeepError
from turnkeep.stores.protocol import Key

POLL_SECONDS = 60

# A deployment may share the store. Its turns, notices and summaries need its own models and tools.
_ANYONES = tuple(kind for kind in get_args(Kind) if kind not in ("run", "notify", "summarize"))
_OWN = (*_ANYONES, "summarize")

_log = logging.getLogger("turnkeep")
_next_poll: dict[int, float] = {}


class Chores:
    """Does a session's jobs on threads that the process waits for when it exits."""

    def __init__(self) -> None:
        self._threads: set[threading.Thread] = set()

    def wake(self, backend: Backend, job: Key) -> None:
        """Do a job that this session has just asked for."""
        self._start(backend, [job], _OWN)

    def poll(self, backend: Backend) -> None:
        """Once a minute for each store, take up what has come due or was left by a crash."""
        store, now = id(backend.store), time.monotonic()
        if store not in _next_poll:
            weakref.finalize(backend.store, _next_poll.pop, store, None)
        elif now < _next_poll[store]:
            return
        _next_poll[store] = now + POLL_SECONDS
        try:
            if next(worker.due_jobs(backend), None):
                self._start(backend, worker.due_jobs(backend), _ANYONES)
        except TurnkeepError as error:
            _put_off(error)

    def wait(self) -> None:
        """Return when every job is done, and every job that those asked for."""
        while self._threads:
            for thread in list(self._threads):
                thread.join()

    def _start(self, backend: Backend, jobs: Iterable[Key], kinds: tuple[str, ...]) -> None:
        began = threading.Event()

        def run() -> None:
            self._threads.add(thread)
            began.set()
            try:
                for job in jobs:
                    (item,) = backend.store.get([job])
                    if item and item.fields.get("job") in kinds:
                        worker.run_job(backend, job)
            except TurnkeepError as error:
                _put_off(error)
            finally:
                self._threads.remove(thread)

        thread = threading.Thread(target=run, name="turnkeep-chores", daemon=False)
        try:
            thread.start()
        except RuntimeError as error:  # The interpreter is shutting down.
            return _put_off(error)
        began.wait()
        return None


def _put_off(error: Exception) -> None:
    _log.warning("Work in the background is left for later: %s", error)

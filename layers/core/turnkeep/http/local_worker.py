"""The worker on threads: woken for each job, and polling for what a wake missed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from turnkeep.core.backend import Backend
from turnkeep.core.worker import due_jobs, run_job
from turnkeep.http.logs import facts_of
from turnkeep.stores.protocol import Key

# Beyond so many jobs at once, the others wait their turn.
_THREADS = 64


class LocalWorker:
    """Takes a function for its backend, since the backend takes its `wake`."""

    def __init__(self, backend: Callable[[], Backend], poll_seconds: float) -> None:
        self._backend = backend
        self._poll_seconds = poll_seconds
        self._stopping = threading.Event()
        self._changed = threading.Condition()
        self._waiting: dict[Key, None] = {}  # an ordered set
        self._threads = 0

    def start(self) -> None:
        with self._changed:
            self._spawn(self._poll)

    def wake(self, job: Key) -> None:
        """Look at a job now."""
        with self._changed:
            self._waiting[job] = None
            if self._threads <= _THREADS and not self._stopping.is_set():
                self._spawn(self._work)

    def stop(self, seconds: float) -> None:
        """Take no more jobs, and wait at most `seconds` for those at hand."""
        self._stopping.set()
        with self._changed:
            self._changed.wait_for(lambda: not self._threads, seconds)

    def _spawn(self, work: Callable[[], None]) -> None:
        self._threads += 1
        threading.Thread(target=work, daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._stopping.is_set() or not self._waiting:
                    return self._leave()
                del self._waiting[job := next(iter(self._waiting))]
            with self._surviving():
                run_job(self._backend(), job)

    def _poll(self) -> None:
        backend = self._backend()
        while not self._stopping.is_set():
            with self._surviving():
                for job in due_jobs(backend):
                    self.wake(job)
                if backend.meter:
                    backend.meter.total(backend.clock() + self._poll_seconds + 1)
            self._stopping.wait(self._poll_seconds)
        with self._changed:
            self._leave()

    def _leave(self) -> None:
        self._threads -= 1
        self._changed.notify_all()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the job comes due again
            self._backend().observe("job_failed", facts_of(error))

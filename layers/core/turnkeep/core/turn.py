"""The turn, once claimed and loaded: call the model, run its tools, commit.

Every door runs this one turn. `turns.py` claims the session and decides what there is to run.
"""

import contextlib
import queue
import time
from collections.abc import Callable, Generator

from turnkeep.core import jobs
from turnkeep.core.attempt import Attempt, Cancelled, OutOfTime
from turnkeep.core.calls import answer_calls
from turnkeep.core.chain import run_chain
from turnkeep.core.context import ContextBuilder
from turnkeep.core.erasure import clean_up_after
from turnkeep.core.events import Event, EventLog, last_id
from turnkeep.core.records import Status
from turnkeep.core.state import TurnState
from turnkeep.core.step import Steps
from turnkeep.core.threads import spawn
from turnkeep.errors import (
    InvalidRequest,
    ModelError,
    ModelTimeout,
    StorageUnavailable,
    TooLarge,
    TurnkeepError,
)

# The longest silence before a stream yields `None`, so that its door can send a keep-alive.
KEEP_ALIVE_SECONDS = 10


class Turn:
    """A turn that this process holds the lease for. Call `result` or `events`, once."""

    def __init__(self, attempt: Attempt, builder: ContextBuilder) -> None:
        self.id = attempt.record.id
        self._attempt = attempt
        self._journal = attempt.journal
        self._steps = Steps(attempt, builder)

    def result(self, listen: Callable[[Event], None] | None = None) -> TurnState:
        """Run to the end, or to a wait. Raises only if how it ended could not be stored."""
        attempt, lease, began = self._attempt, self._journal.lease, time.perf_counter()
        if listen:
            attempt.events = EventLog(attempt.backend, lease.head, attempt.record, listen)
            lease.on_tick = attempt.events.flush
            # An event must fit in an item, so this one has none of the turn's bulk.
            started = self._journal.state.to_dict()
            started.update(round=attempt.record.round, messages=[], steps=[])
            attempt.emit("turn.started", **started)
        try:
            with lease.given_up_on_error():
                self._run()
        except TurnkeepError as error:
            error.turn_id = self.id
            attempt.record.status, attempt.record.error = "failed", error.to_dict()
            raise
        finally:
            attempt.settle()
            if lease.stopped.done() and lease.stopped.result():
                clean_up_after(attempt.backend, lease.head)
            self._observe(time.perf_counter() - began)
        return self._journal.state

    def events(self) -> Generator[Event | None, None, None]:
        """Run, yielding each event, and `None` in a long silence. Leaving early changes nothing."""
        inbox: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        running = spawn(self.result, inbox.put)
        running.add_done_callback(lambda _: inbox.put(None))
        try:
            while True:
                try:
                    if (event := inbox.get(timeout=KEEP_ALIVE_SECONDS)) is None:
                        break
                except queue.Empty:
                    event = None
                yield event
        except KeyboardInterrupt:
            self.cancel()
            raise
        finally:
            with contextlib.suppress(TurnkeepError):
                running.result()
        state = self._journal.state
        yield Event(last_id(state.record), "turn.finished", state.to_dict())

    def cancel(self) -> None:
        """Stop it at once, from another thread of this process."""
        self._journal.lease.stop()

    def _run(self) -> None:
        journal, record = self._journal, self._attempt.record
        try:
            if chain := self._attempt.plan.settings.chain:
                run_chain(self._attempt, self._steps, chain)
            else:
                self._loop()
        except (Cancelled, KeyboardInterrupt) as stop:
            if text := "".join(self._steps.partial):
                journal.add_reply({"role": "assistant", "content": text})
            record.finish_reason = "cancelled"
            self._commit("cancelled")
            if isinstance(stop, KeyboardInterrupt):
                raise
        except OutOfTime:
            self._store_events()
            journal.save([jobs.mark_session(journal.lease.head, "run")], release=True)
        except (ModelError, ModelTimeout, InvalidRequest, TooLarge) as error:
            self._store_events()
            journal.close("failed", error)
        else:
            needs = set(record.pending.values())
            if not needs or (needs == {"client"} and self._attempt.request.calls == "leave"):
                self._commit("completed")
            else:
                self._store_events()
                journal.wait()

    def _loop(self) -> None:
        """Let the model choose tools until it answers, or until a call must wait for someone."""
        attempt, journal, record = self._attempt, self._journal, self._attempt.record
        while True:
            answer_calls(attempt)
            if record.pending:
                return
            record.step += 1
            attempt.emit("step.started", step=record.step)
            must_answer = record.step >= attempt.plan.settings.max_steps
            reply = self._steps.ask(must_answer=must_answer)
            message, native = reply.message, reply.native
            if must_answer and message.get("tool_calls"):
                message, native = {"role": "assistant", "content": message["content"] or ""}, None
                record.finish_reason = "max_steps"
            journal.add_reply(message, native)
            if not message.get("tool_calls"):
                return

    def _commit(self, status: Status) -> None:
        head, backend = self._journal.lease.head, self._attempt.backend
        changes, values = self._steps.for_next_turn()
        lifetime = self._attempt.plan.settings.ttl_seconds or 0
        if lifetime != self._steps.builder.window.head.lifetime:
            changes += jobs.mark_expiry(head, lifetime, backend.now())
            values["lifetime"] = lifetime
        self._store_events()
        self._journal.close(status, None, changes, values)

    def _store_events(self) -> None:
        """They go first, so that whoever sees the turn's end has seen all that came before."""
        if events := self._attempt.events:
            with contextlib.suppress(StorageUnavailable):
                events.flush()

    def _observe(self, seconds: float) -> None:
        record, head = self._attempt.record, self._journal.lease.head
        facts = {"tenant": head.address.tenant, "session_id": head.address.id, "turn_id": self.id}
        outcome = {"status": record.status, "error": record.error and record.error["code"]}
        counts = {"steps": record.step, "seconds": seconds, **self._attempt.spent.to_dict()}
        self._attempt.backend.observe("turn", facts | outcome | counts)

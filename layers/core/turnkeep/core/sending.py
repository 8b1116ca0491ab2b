"""Sending: claim the session, load it, and find out whether this is a new turn or a retry."""

from dataclasses import dataclass
from typing import TypeAlias

from turnkeep.core import ids, jobs
from turnkeep.core.backend import Backend
from turnkeep.core.claims import Patience, bury_unrecorded, check_not_awaiting, close_open_turn
from turnkeep.core.entries import check_messages
from turnkeep.core.follow import Followed
from turnkeep.core.head import Head, find_head, no_session, read_head
from turnkeep.core.lease import Lease, Taken
from turnkeep.core.loading import Loaded, check_limits, start
from turnkeep.core.options import Sending
from turnkeep.core.queueing import Queueing
from turnkeep.core.records import IdempotencyKey, TurnRecord, TurnRequest
from turnkeep.core.state import TurnState, read_record, read_state
from turnkeep.core.turn import Turn
from turnkeep.errors import Conflict, Interrupted, InvalidRequest, NotFound
from turnkeep.rules import limits
from turnkeep.rules.jsontext import check_size
from turnkeep.rules.messages import is_blank
from turnkeep.rules.names import Address

# Both have `id`, `result()` and `events()`. A `Turn` holds the lease until one of them is used.
Started: TypeAlias = Turn | Followed


def send(backend: Backend, address: Address, request: TurnRequest, how: Sending) -> Started:
    """Begin a turn. All that can refuse it is raised here, before the model is paid."""
    check_request(request)
    key = IdempotencyKey.of(how.key, "send", request.messages, request.overrides, request.options)
    return _Send(backend, address, request, how, key).begin()


def check_request(request: TurnRequest) -> None:
    check_messages(request.messages)
    if all(is_blank(message) and message["role"] != "tool" for message in request.messages):
        raise InvalidRequest("The message is empty. Give some text or a file.", param="content")
    check_size(request.messages, limits.REQUEST_BYTES, "content")
    if request.variables:
        check_size(request.variables, limits.REQUEST_BYTES, "variables")


@dataclass(slots=True)
class _Send:
    backend: Backend
    address: Address
    request: TurnRequest
    how: Sending
    key: IdempotencyKey | None
    # Whether this request has waited for a turn with its own key.
    _has_awaited: bool = False

    def begin(self) -> Started:
        backend, how = self.backend, self.how
        seconds = backend.busy_seconds if how.if_busy == "wait" else 0
        patience = Patience(backend, self.address, seconds, how.deadline)
        if how.background and (queued := self._enqueue()):
            return queued
        head = None if how.create else read_head(backend, self.address)
        while True:
            try:
                lease = self._claim(head)
            except Taken as taken:
                head = taken.head
                if head is None or self._is_free(head):
                    continue
            else:
                with lease.given_up_on_error():
                    if started := self._admit(lease):
                        return started
                lease.give_up()
                head = find_head(backend, self.address)
            while head and not self._is_free(head):
                how.check_agent(head.agent)
                record = self._known_turn(head)
                is_running = record is not None and not record.is_settled
                must_wait = is_running and not (how.stream or how.background)
                if record and not must_wait and not self._resumes(record, head):
                    return self._follow(head, record)
                self._has_awaited |= is_running
                patience.pause(for_own_turn=is_running)
                head = find_head(backend, self.address)

    def _is_free(self, head: Head) -> bool:
        return not (head.is_held(self.backend.now()) or head.has_background_work)

    def _claim(self, seen: Head | None) -> Lease:
        key = str(self.key or "")
        if seen is not None:
            return Lease.take(self.backend, seen, nonce=ids.new_token(), key=key)
        if not self.how.create:
            raise no_session(self.address)
        return Lease.open(self.backend, self.address, self.how.new_agent, key)

    def _admit(self, lease: Lease) -> Started | None:
        """With the lease: the turn to run or to hand back, or `None` if queued ones go first."""
        backend, key, how = self.backend, self.key, self.how
        how.check_agent(lease.head.agent)
        bury_unrecorded(lease)
        if lease.head.has_background_work:
            return None
        limits_checked = check_limits(backend, lease.head, by_token=how.agents is not None)
        try:
            loaded = Loaded.read(backend, lease.head, key)
        finally:
            refusal = limits_checked and limits_checked.exception()
        record = None
        if target := key and key.target(loaded.key_item, backend.now()):
            record = self._record(lease.head, target)
            is_dead = record.status == "running"
            if not (is_dead or self._resumes(record, lease.head)):
                lease.give_up()
                return self._follow(lease.head, record)
        check_not_awaiting(lease.head)
        if refusal:
            raise refusal
        builder = loaded.builder(self.request)
        if lease.head.open and not (record and record.id == lease.head.open):
            close_open_turn(lease)
            loaded = Loaded.read(backend, lease.head)
            builder = loaded.builder(self.request)
        if record is None:
            turn_id = ids.turn_id(lease.head.length + 1, lease.head.nonce)
            record = TurnRecord(turn_id, backend.now(), label=self.request.label)
            journal = loaded.journal(lease, record, self.request, key=key)
            return start(journal, builder, self.request, how.deadline)
        record.background, record.deaths = how.background, 0
        journal = loaded.journal(lease, record, self.request)
        if how.background:
            journal.save([jobs.mark_session(lease.head, "run")], release=True)
            return Followed(backend, journal.state, how.deadline)
        journal.save()
        return start(journal, builder, self.request, how.deadline)

    def _enqueue(self) -> Followed | None:
        """Queue the turn, or find it by its key. `None` if it is a failed one to take up again."""
        backend, how = self.backend, self.how
        queueing = Queueing(backend, self.address, self.request, how, self.key)
        while True:
            if head := find_head(backend, self.address):
                how.check_agent(head.agent)
                if record := self._known_turn(head):
                    return None if self._resumes(record, head) else self._follow(head, record)
            elif not how.create:
                raise no_session(self.address)
            if record := queueing.try_once(head):
                return Followed(backend, TurnState(self.address, record), how.deadline)

    def _known_turn(self, head: Head) -> TurnRecord | None:
        """The turn that this request's key stands for, found without the lease."""
        if self.key is None:
            return None
        (item,) = self.backend.store.get([self.key.item_key(head)])
        if target := self.key.target(item, self.backend.now()):
            return self._record(head, target)
        holder = IdempotencyKey.of_holder(head)
        if holder and holder.name == self.key.name and not head.open and head.active_turn_id:
            self.key.check(holder.content)
            return read_record(self.backend, head, head.active_turn_id)
        return None

    def _resumes(self, record: TurnRecord, head: Head) -> bool:
        """A failed turn is taken up again, but not by a retry that has just watched it fail."""
        has_died = record.error is not None and record.error["code"] == Interrupted.code
        return record.can_resume(head) and (has_died or not self._has_awaited)

    def _record(self, head: Head, turn_id: str) -> TurnRecord:
        try:
            return read_record(self.backend, head, turn_id)
        except NotFound:
            raise _removed() from None

    def _follow(self, head: Head, record: TurnRecord) -> Followed:
        if record.error and not record.can_resume(head):
            advice = " The session has moved on, so send the message again with a new key."
            record.error |= {"message": record.error["message"] + advice, "retryable": False}
        try:
            return Followed(self.backend, read_state(self.backend, head, record), self.how.deadline)
        except NotFound:
            raise _removed() from None


def _removed() -> Conflict:
    return Conflict(
        "The turn with this idempotency key has been removed from the history. Use a new key.",
        param="Idempotency-Key",
    )

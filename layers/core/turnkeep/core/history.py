"""The history as something to edit: append, edit, remove, rewind and rewrite."""

import dataclasses
import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from turnkeep.core import ids, jobs, transcript
from turnkeep.core.backend import Backend
from turnkeep.core.claims import close_open_turn, holding
from turnkeep.core.entries import NOTES, Entry, check_messages, check_notes, number
from turnkeep.core.head import EMPTY_HISTORY, NO_SUMMARY, SECOND, Head, read_head
from turnkeep.core.lease import Lease
from turnkeep.core.publishing import stage
from turnkeep.core.records import IdempotencyKey
from turnkeep.core.sessions import check_round
from turnkeep.core.summaries import summary_key
from turnkeep.core.sweep import forget, trim
from turnkeep.errors import Conflict, InvalidRequest, NotFound
from turnkeep.rules import limits
from turnkeep.rules.jsontext import check_size
from turnkeep.rules.messages import Message, check_content
from turnkeep.rules.names import Address
from turnkeep.stores.protocol import Change, ConditionFailed, Delete, Update, Value

# A rewrite of at most so many messages is one transaction, unless they are large.
_IN_PLACE = 40


def append(
    backend: Backend, address: Address, messages: Sequence[Message], key: str | None = None
) -> list[Entry]:
    """Add messages with no model call, all or none."""
    check_messages(messages)
    if not messages:
        raise InvalidRequest("`messages` must hold at least one message.", param="messages")
    known = IdempotencyKey.of(key, "append", messages)
    with holding(backend, address) as lease:
        (item,) = backend.store.get([known.item_key(lease.head)]) if known else (None,)
        if target := known and known.target(item, backend.now()):
            return _appended_before(backend, lease.head, target, len(messages))
        close_open_turn(lease)
        head, now = lease.head, backend.now()
        entries = list(number(messages, head.length, head.rounds, lease.tag, now))
        changes = [known.to_put(head, entries[0].id, now)] if known else []
        # Readers check only the last write against the head, so see the one before it land.
        list(transcript.read(backend, head, head.tail or head.length + 1, head.length))
        lease.write(_window_after(head, entries), changes, entries, release=True)
        return entries


def get_message(backend: Backend, head: Head, message_id: str) -> Entry:
    position, tag = ids.split_id("msg", message_id) or (0, "")
    entry = next(transcript.read_loaded(backend, head, position, position), None)
    if entry is None or entry.tag != tag or not entry.role:
        raise NotFound(f"This session has no message `{message_id}`.")
    return entry


def edit(backend: Backend, address: Address, message_id: str, changes: Mapping[str, Any]) -> Entry:
    """Change a message's `content`, `metadata` or `feedback`."""
    check_notes(changes)
    notes = {name: changes[name] for name in NOTES if name in changes}
    if "content" not in changes:
        return _annotate(backend, address, message_id, notes)
    check_content(changes["content"], "content")
    check_size(changes["content"], limits.REQUEST_BYTES, "content")
    with holding(backend, address) as lease:
        old = get_message(backend, lease.head, message_id)
        new = dataclasses.replace(old)
        # What the provider attached to the old text would be refused with the new.
        new.hold(old.message | {"content": changes["content"]})
        new.annotate(notes)
        _replace(lease, old, new)
        return new


def remove(backend: Backend, address: Address, message_id: str) -> Head:
    """Remove a message. The others keep their ids and rounds."""
    with holding(backend, address) as lease:
        old = get_message(backend, lease.head, message_id)
        close_open_turn(lease)
        head = lease.head
        # If that empties the last round, the round goes, and its number is used again.
        later = transcript.read(backend, head, 1, head.length, reverse=True, page=8)
        last = list(itertools.takewhile(lambda entry: entry.round == head.rounds, later))
        if [entry.id for entry in last if entry.role] == [old.id]:
            _cut(lease, last[-1].position - 1)
        else:
            blank = Entry(
                old.position, old.round, old.tag, old.at, turn=old.turn, record=old.record
            )
            _replace(lease, old, blank)
        return lease.head


def rewind(backend: Backend, address: Address, through_round: int) -> Head:
    """Drop every round after `through_round`."""
    with holding(backend, address) as lease:
        if check_round(lease.head, through_round) < lease.head.rounds:
            close_open_turn(lease)
            _cut(lease, transcript.end_of_round(backend, lease.head, through_round))
        return lease.head


def rewrite(backend: Backend, seen: Head, keep: int, messages: Sequence[Message]) -> Head:
    """Replace all that follows the position `keep`, if the history is still as it was `seen`."""
    check_messages(messages)
    with holding(backend, seen.address) as lease:
        if lease.head.version != seen.version:
            raise Conflict("Another writer has changed this session. Load it again.")
        close_open_turn(lease)
        head = lease.head
        keep = head.length if keep >= seen.length else keep
        entries = list(
            number(messages, keep, _round_at(backend, head, keep), lease.tag, backend.now())
        )
        if keep == head.length:
            lease.write(_window_after(head, entries), [], entries, release=True)
        elif len(entries) <= _IN_PLACE and sum(e.size + len(e.notes) for e in entries) < 500_000:
            _cut(lease, keep, entries)
        else:
            _copy(lease, keep, entries)
        return lease.head


def _window_after(head: Head, entries: list[Entry]) -> dict[str, Value]:
    """The next turn reads all from `start` on, so appends must not leave it far behind."""
    return {"start": 0} if entries and entries[-1].position - head.start > 200 else {}


def _appended_before(backend: Backend, head: Head, first_id: str, count: int) -> list[Entry]:
    first, tag = ids.split_id("msg", first_id) or (0, "")
    stored = transcript.read_loaded(backend, head, first, first + count - 1)
    return [entry for entry in stored if entry.tag == tag and entry.role]


def _annotate(
    backend: Backend, address: Address, message_id: str, notes: Mapping[str, Any]
) -> Entry:
    """The model never sees notes, so they need no lease and can be set while a turn runs."""
    while True:
        head = read_head(backend, address)
        entry = get_message(backend, head, message_id)
        unchanged = {"tag": entry.tag, "role": entry.role, "notes": entry.notes or None}
        entry.annotate(notes)
        try:
            backend.store.transact(
                [
                    Update(
                        head.item_key, head.changes({"updated": backend.now()}), head.same("clears")
                    ),
                    Update(
                        head.message_key(entry.position), {"notes": entry.notes or None}, unchanged
                    ),
                ]
            )
        except ConditionFailed:
            continue
        return entry


def _replace(lease: Lease, old: Entry, new: Entry) -> None:
    head = lease.head
    count = head.count - (not new.role)
    _commit_edit(lease, old.position, [new.to_put(lease.backend.store, head)], [], {"count": count})
    forget(lease.backend, head, [old], turns=False)


def _cut(lease: Lease, keep: int, entries: Sequence[Entry] = ()) -> None:
    """End the history at the position `keep`, and put `entries` after it."""
    backend, head = lease.backend, lease.head
    replaced = list(transcript.read(backend, head, keep + 1, keep + len(entries)))
    job = jobs.mark_session(head, "trim", backend.now() + 5 * SECOND)
    values: dict[str, Value] = {"count": _count_through(backend, head, keep) + len(entries)}
    if not entries:
        values |= {"length": keep, "rounds": _round_at(backend, head, keep), "tail": 0}
    _commit_edit(lease, keep + 1, [job], entries, values | {"last_response": ""})
    forget(backend, head, replaced)
    # One batch here, before a new turn writes over the messages that name blobs.
    if trim(backend, lease.head, deadline=0) is None:
        jobs.finish(backend, job.key, str(job.fields["cause"]))


def _copy(lease: Lease, keep: int, entries: list[Entry]) -> None:
    """Build the new history as a new generation, so that a crash leaves the old one whole."""
    backend, head = lease.backend, lease.head
    # A clear takes the next number, and an earlier try may have left something under any other.
    new = head.but({"clears": head.clears + 2 + secrets.randbelow(1_000_000)})
    kept = transcript.read_loaded(backend, head, 1, keep)
    staged = stage(backend, new, itertools.chain(kept, entries), new.generation)
    values = EMPTY_HISTORY | staged.counts | {"clears": new.clears, "updated": backend.now()}
    changes = [*staged.changes, jobs.mark_sweep(head, head.generation)]
    lease.write(values, changes, release=True)


def _commit_edit(
    lease: Lease,
    position: int,
    changes: list[Change],
    entries: Sequence[Entry],
    values: dict[str, Value],
) -> None:
    """Commit a change to the history from `position` on, and drop a summary that covers it."""
    head = lease.head
    values |= {"edits": head.edits + 1, "start": 0, "updated": lease.backend.now()}
    values["summary_asked"] = 0
    try:
        if head.summary < position:
            # A summary is written without the lease, so one may have come since the claim.
            return lease.write(values, changes, entries, release=True, unchanged=["summary"])
    except ConditionFailed:
        pass
    stale = [*changes, Delete(summary_key(head))]
    return lease.write(values | NO_SUMMARY, stale, entries, release=True)


def _round_at(backend: Backend, head: Head, position: int) -> int:
    if position == head.length:
        return head.rounds
    return next((entry.round for entry in transcript.read(backend, head, position, position)), 0)


def _count_through(backend: Backend, head: Head, position: int) -> int:
    """How many messages there are up to a position. Only removals make that take a read."""
    if head.count == head.length or not position:
        return position
    dropped = transcript.read(backend, head, position + 1, head.length)
    return head.count - sum(bool(entry.role) for entry in dropped)

"""The history as something to edit: append, edit, remove, rewind and rewrite."""

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from turnkeep.core import ids, jobs, transcript
from turnkeep.core.about import default_title, retitle
from turnkeep.core.backend import Backend
from turnkeep.core.claims import close_open_turn, holding
from turnkeep.core.entries import Entry, check_messages, check_notes, number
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
_IN_PLACE_BYTES = 500 * limits.KB

# A change this near the start may touch the message that the default title quotes.
_OPENING = 20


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
        _extend(lease, entries, [known.to_put(head, entries[0].id, now)] if known else [])
        return entries


def get_message(backend: Backend, head: Head, message_id: str) -> Entry:
    """One message, with its body."""
    position, tag = ids.split_id("msg", message_id) or (0, "")
    entry = next(transcript.read_loaded(backend, head, position, position), None)
    if entry is None or entry.tag != tag or not entry.role:
        raise NotFound(f"This session has no message `{message_id}`.")
    return entry


def edit(backend: Backend, address: Address, message_id: str, changes: Mapping[str, Any]) -> Entry:
    """Change a message's `content`, `metadata` or `feedback`."""
    notes = {name: value for name, value in changes.items() if name != "content"}
    if unknown := sorted(notes.keys() - {"metadata", "feedback"}):
        raise InvalidRequest(
            f"`{unknown[0]}` cannot be changed: give `content`, `metadata` or `feedback`.",
            param=unknown[0],
        )
    check_notes(notes)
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
        rounds = transcript.round_at(backend, head, keep)
        entries = list(number(messages, keep, rounds, lease.tag, backend.now()))
        size = sum(entry.size + len(entry.notes) for entry in entries)
        if keep == head.length:
            _extend(lease, entries, [])
        elif len(entries) <= _IN_PLACE and size < _IN_PLACE_BYTES:
            _cut(lease, keep, entries)
        else:
            _copy(lease, keep, entries)
        return lease.head


def _extend(lease: Lease, entries: list[Entry], changes: list[Change]) -> None:
    head = lease.head
    # Readers check only the last write against the head, so see the one before it land.
    list(transcript.read(lease.backend, head, head.tail or head.length + 1, head.length))
    # The next turn reads all from `start` on, so appends must not leave it far behind.
    is_far = len(entries) > 200 or head.length - head.start > 1000
    lease.write({"start": 0} if is_far else {}, changes, entries, release=True)


def _appended_before(backend: Backend, head: Head, first_id: str, count: int) -> list[Entry]:
    first, tag = ids.split_id("msg", first_id) or (0, "")
    stored = transcript.read_loaded(backend, head, first, first + count - 1)
    if entries := [entry for entry in stored if entry.tag == tag and entry.role]:
        return entries
    raise Conflict(
        "The messages with this idempotency key have been removed from the history. Use a new key.",
        param="Idempotency-Key",
    )


def _annotate(
    backend: Backend, address: Address, message_id: str, notes: Mapping[str, Any]
) -> Entry:
    """The model never sees notes, so they need no lease and can be set while a turn runs."""
    while True:
        head = read_head(backend, address)
        entry = get_message(backend, head, message_id)
        unchanged = {"tag": entry.tag, "role": entry.role, "notes": entry.notes or None}
        entry.annotate(notes)
        renewal = head.changes({"updated": backend.now()})
        changes = [
            Update(head.item_key, renewal, head.same("clears")),
            Update(head.message_key(entry.position), {"notes": entry.notes or None}, unchanged),
        ]
        try:
            backend.store.transact(changes)
        except ConditionFailed:
            continue
        return entry


def _replace(lease: Lease, old: Entry, new: Entry) -> None:
    backend, head = lease.backend, lease.head
    put = new.to_put(backend.store, head)
    write: Change = put
    if new.role and new.notes == old.notes:
        # Notes are set without the lease, and a whole new item would drop one that has just come.
        body = {name: put.fields.get(name) for name in ("body", "blob", "size", "tokens")}
        write = Update(put.key, body)
    later = transcript.read_loaded(backend, head, old.position + 1, _OPENING)
    values: dict[str, Value] = {"count": head.count - (not new.role)}
    changes = _retitled(lease, old.position, itertools.chain([new], later), values)
    _commit_edit(lease, old.position, [write, *changes], [], values)
    forget(backend, head, [old], turns=False)


def _cut(lease: Lease, keep: int, entries: Sequence[Entry] = ()) -> None:
    """End the history at the position `keep`, and put `entries` after it."""
    backend, head = lease.backend, lease.head
    replaced = list(transcript.read(backend, head, keep + 1, keep + len(entries)))
    job = jobs.mark_session(head, "trim", backend.now() + 5 * SECOND)
    values: dict[str, Value] = {
        "count": _count_through(backend, head, keep) + len(entries),
        # A window that starts where it did keeps the provider's cache through a "regenerate".
        "start": head.start if head.start <= keep else 0,
        "last_response": "",
    }
    if not entries:
        values |= {"length": keep, "rounds": transcript.round_at(backend, head, keep), "tail": 0}
    # In a session with no title yet, writing the entries gives it one.
    changes = _retitled(lease, keep + 1, entries, values) if head.titled else []
    _commit_edit(lease, keep + 1, [job, *changes], entries, values)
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
    try:
        staged = stage(backend, new, itertools.chain(kept, entries), new.generation)
        values = EMPTY_HISTORY | staged.counts | {"titled": int(bool(staged.title))}
        values |= {"clears": new.clears, "updated": backend.now()}
        changes = [retitle(head, staged.title), jobs.mark_sweep(head, head.generation)]
        lease.write(values, [*staged.changes, *changes], release=True)
    except ConditionFailed:
        raise Conflict("The session changed while it was rewritten.", retryable=True) from None


def _retitled(
    lease: Lease, position: int, rest: Iterable[Entry], values: dict[str, Value]
) -> list[Change]:
    """The default title's write, if any, when the history from `position` on becomes `rest`."""
    earlier = transcript.read_loaded(lease.backend, lease.head, 1, position - 1, page=2)
    if position > _OPENING or default_title(earlier):
        return []
    title = default_title(rest)
    values["titled"] = int(bool(title))
    return [retitle(lease.head, title)]


def _commit_edit(
    lease: Lease,
    position: int,
    changes: list[Change],
    entries: Sequence[Entry],
    values: dict[str, Value],
) -> None:
    """Commit a change to the history from `position` on, and drop a summary that covers it."""
    head = lease.head
    values |= {"edits": head.edits + 1, "updated": lease.backend.now(), "summary_asked": 0}
    if head.summary < position:
        # A summary is written without the lease, so one may have come since the claim.
        with contextlib.suppress(ConditionFailed):
            lease.write(values, changes, entries, release=True, unchanged=["summary"])
            return
    lease.write(values | NO_SUMMARY, [*changes, Delete(summary_key(head))], entries, release=True)


def _count_through(backend: Backend, head: Head, position: int) -> int:
    """How many messages there are up to a position. Only removals make that take a read."""
    if head.count == head.length or not position:
        return position
    dropped = transcript.read(backend, head, position + 1, head.length)
    return head.count - sum(bool(entry.role) for entry in dropped)

"""Deleting answers at once, by removing the head. What the head named is swept afterwards."""

import math

from turnkeep.core import bodies, jobs
from turnkeep.core.backend import Backend
from turnkeep.core.entries import Entry
from turnkeep.core.head import SECOND, Head
from turnkeep.core.jobs import Job
from turnkeep.core.threads import batched
from turnkeep.stores.protocol import LAST, Check, ConditionFailed, Delete, Key, Store
from turnkeep.stores.scan import items_under

_TRIM_ITEMS = 90
_SWEEP_ITEMS = 500


def retire(backend: Backend, head: Head, *unchanged: str, wake: bool = True) -> Key | None:
    """Delete a session, which fences out its running turn. Return the job that sweeps it.

    Does nothing if the session is gone, or one of the `unchanged` fields has changed.
    """
    job = jobs.mark_sweep(head, f"{head.birth}/")
    try:
        backend.store.transact([Delete(head.item_key, head.same(*unchanged)), job])
    except ConditionFailed:
        return None
    if wake:
        backend.wake(job.key)
    return job.key


def sweep(backend: Backend, job: Job, deadline: float) -> int | None:
    """Remove a deleted session, or a cleared generation. Returns 0 if the time ran out."""
    store, prefix = backend.store, job.data["prefix"]
    is_first_pass = job.key.partition != job.data["events"]
    if is_first_pass and not delete_under(backend, job.key.partition, prefix, deadline):
        return 0
    if not delete_under(backend, job.data["events"], prefix, deadline):
        return 0
    store.delete_blobs(job.data["blobs"] + prefix)
    if is_first_pass:
        # Blobs and events are written with no fence, so a stalled turn can still add some. The
        # second pass is kept under a key that names nobody.
        again = Key(job.data["events"], job.key.sort)
        due = backend.now() + jobs.AFTER_LONGEST_TURN
        store.transact([jobs.mark(again, "sweep", due, **job.data)])
    return None


def trim(backend: Backend, head: Head, deadline: float) -> int | None:
    """Remove what a rewind left past the head. Returns when to come back, if some is left."""
    first, last = head.message_key(head.length + 1).sort, head.history_key("m/" + LAST).sort
    more = True
    while more:
        items, more = backend.store.query(head.address.partition, first, last, limit=_TRIM_ITEMS)
        if not items:
            break
        # A turn may be about to write at these very positions.
        guard = Check(head.item_key, head.same("clears", "length", "edits") | {"token": None})
        try:
            backend.store.transact([guard, *(Delete(item.key) for item in items)])
        except ConditionFailed:
            return backend.now() + 5 * SECOND
        forget(backend, head, [Entry.from_item(item) for item in items])
        if more and backend.clock() > deadline:
            return 0
    return None


def forget(backend: Backend, head: Head, entries: list[Entry], *, turns: bool = True) -> None:
    """Remove the blobs of messages that are gone, and other copies of their text."""
    store = backend.store
    for entry in entries:
        if entry.blob:
            bodies.delete(store, head, entry.blob)
    owners = {entry.turn for entry in entries if entry.turn}
    for turn_id in owners:
        delete_under(backend, head.events, f"{head.generation}{turn_id}/")
    if turns:
        _delete_turns(store, head, owners)


def delete_under(backend: Backend, partition: str, prefix: str, deadline: float = math.inf) -> bool:
    """Delete items by prefix. Returns false if the time ran out first."""
    for items in batched(items_under(backend.store, partition, prefix), _SWEEP_ITEMS):
        backend.store.batch([Delete(item.key) for item in items])
        if len(items) == _SWEEP_ITEMS and backend.clock() > deadline:
            return False
    return True


def _delete_turns(store: Store, head: Head, turn_ids: set[str]) -> None:
    keys = [head.history_key(f"turn/{turn_id}") for turn_id in turn_ids]
    stored = [item.key for item in store.get(keys) if item]
    store.batch([Delete(key) for key in stored])
    for key in stored:
        bodies.delete(store, head, key.sort.rpartition("/")[2] + "/")

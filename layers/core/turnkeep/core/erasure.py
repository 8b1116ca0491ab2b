"""Erasing all that is kept of a user or a tenant."""

import math
from typing import Any

from turnkeep.core import jobs
from turnkeep.core.backend import Backend
from turnkeep.core.head import SECOND, Head, stored_head
from turnkeep.core.jobs import Job
from turnkeep.core.sweep import delete_under, retire, sweep
from turnkeep.core.threads import batched, each
from turnkeep.rules.names import check_name, digest
from turnkeep.stores.protocol import Item, Key
from turnkeep.stores.scan import entries_of, items_under


def erase(backend: Backend, tenant: str, user: str | None, deadline: float = math.inf) -> bool:
    """Erase a user's sessions and usage or, with no `user`, a tenant's.

    Returns false if the deadline came first, and a worker has the rest. The job runs again after
    the longest possible turn, for sessions that the index did not list yet. It names nobody.
    """
    owner = (check_name(tenant, "tenant"), *(() if user is None else [check_name(user, "user")]))
    data: dict[str, Any] = {"index": "tenant" if user is None else "user", "before": backend.now()}
    put = jobs.mark(_job_key(*owner), "erase", backend.now() + jobs.AFTER_LONGEST_TURN, **data)
    soon = jobs.mark(put.key, "erase", backend.now() + 60 * SECOND, **data)
    backend.store.transact([soon])
    _forget_usage(backend, tenant, user)
    is_done = _erase_sessions(backend, Job.from_item(Item(soon.key, dict(soon.fields))), deadline)
    # A turn that was running until now may have added some.
    _forget_usage(backend, tenant, user)
    backend.store.transact([put if is_done else jobs.mark(put.key, "erase", **data)])
    if not is_done:
        backend.wake(put.key)
    return is_done


def go_on(backend: Backend, job: Job, deadline: float) -> int | None:
    """The worker's part: finish an erasure, and look once more when late writes have landed."""
    if not _erase_sessions(backend, job, deadline):
        return 0
    last_look: int = job.data["before"] + jobs.AFTER_LONGEST_TURN
    return last_look if backend.now() < last_look else None


def clean_up_after(backend: Backend, head: Head) -> None:
    """Remove what a turn wrote with no fence after its session was cleared, deleted or erased."""
    current = stored_head(backend, head.address)
    if current and current.generation == head.generation:
        return
    delete_under(backend, head.events, head.generation)
    backend.store.delete_blobs(head.blobs + head.generation)
    tenant, user = head.address.tenant, head.address.user
    erasures = backend.store.get([_job_key(tenant), _job_key(tenant, user)])
    if any(item and Job.from_item(item).data["before"] >= head.created for item in erasures):
        _forget_usage(backend, tenant, None if erasures[0] else user)


def _job_key(*owner: str) -> Key:
    return Key("erasures", digest(*owner))


def _forget_usage(backend: Backend, tenant: str, user: str | None) -> None:
    if backend.meter and user is None:
        backend.meter.erase_tenant(tenant)
    elif backend.meter and user is not None:
        backend.meter.erase_user(tenant, user)


def _erase_sessions(backend: Backend, job: Job, deadline: float) -> bool:
    def erase_one(item: Item) -> bool:
        head = Head.from_item(item)
        if head.created > job.data["before"]:
            return True
        retire(backend, head, wake=False)
        # Earlier sessions with this id, and cleared generations, may still wait for their sweeps.
        for stored in items_under(backend.store, head.address.partition, "sweep/"):
            pending = Job.from_item(stored)
            if sweep(backend, pending, deadline) is not None:
                return False
            jobs.finish(backend, pending.key, pending.cause)
        return True

    for entries in batched(entries_of(backend.store, job.data["index"], job.key.sort), 16):
        heads = [item for item in backend.store.get([entry.key for entry in entries]) if item]
        if not all(each(erase_one, heads)) or backend.clock() > deadline:
            return False
    return True

"""A turn that keeps nothing: it reads the real history, and writes to memory."""

import dataclasses
from collections.abc import Sequence

from turnkeep.core.backend import Backend
from turnkeep.core.storage.head import NO_LEASE, NO_OPEN_TURN, NO_SUMMARY, Head
from turnkeep.core.storage.records import TurnRecord
from turnkeep.stores.protocol import Item, Key, Page, Put, Store
from turnkeep.stores.sqlite import MemoryStore


def blank(backend: Backend) -> Backend:
    """A backend with no sessions. Its agents, tools, usage and budgets are the real ones."""
    return _on(MemoryStore(), backend)


def over(backend: Backend, head: Head, through: TurnRecord | None = None) -> Backend:
    """A backend in which one session stands free, as it is now or as it was after a turn."""
    values = NO_LEASE | NO_OPEN_TURN | {"enqueued": 0, "dequeued": 0, "lifetime": 0}
    if through and through.end < head.length:
        values |= {"length": through.end, "rounds": through.round, "tail": 0, "start": 0}
        values |= NO_SUMMARY if head.summary > through.end else {}
    store = _Overlay(backend.store, head)
    store.transact([Put(head.item_key, head.but(values).to_fields())])
    return _on(store, backend)


def _on(store: Store, backend: Backend) -> Backend:
    return dataclasses.replace(backend, store=store, wake=lambda job: None, notify=None)


class _Overlay(MemoryStore):
    """Reads from `below` what was not written here. A turn never queries what it has written."""

    def __init__(self, below: Store, head: Head) -> None:
        super().__init__()
        self._below = below
        self._partition = head.address.partition

    def get(self, keys: Sequence[Key]) -> list[Item | None]:
        own = super().get(keys)
        missing = [key for key, item in zip(keys, own, strict=True) if item is None]
        below = iter(self._below.get(missing))
        return [item or next(below) for item in own]

    def query(
        self, partition: str, first: str, last: str, *, limit: int, reverse: bool = False
    ) -> Page:
        query = self._below.query if partition == self._partition else super().query
        return query(partition, first, last, limit=limit, reverse=reverse)

    def get_blob(self, name: str) -> bytes | None:
        return super().get_blob(name) or self._below.get_blob(name)

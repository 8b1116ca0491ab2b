"""What DynamoDB would bill for the calls made on any store."""

import math
import threading
import time
from collections import Counter
from contextlib import contextmanager

from turnkeep.stores.items import INDEXES, fields_after, item_size
from turnkeep.stores.protocol import Check, ConditionFailed, Delete, Item


class CountingStore:
    """Wraps a store and adds up its calls since `reset()`.

    `read_units`, `write_units` (the table's) and `index_write_units` follow DynamoDB's billing.
    `waits` is the longest chain of calls of which each began after the one before had ended.
    Each call is slowed by `delay` seconds: give a few milliseconds when counting waits, or calls
    made side by side finish too quickly to overlap. Writes cost an extra read of `inner`, so do
    not measure CPU through this.
    """

    def __init__(self, inner, delay=0.0):
        self.inner = inner
        self.delay = delay
        self._lock = threading.RLock()
        self.reset()

    def reset(self):
        self.read_units = self.write_units = self.index_write_units = self.waits = 0
        self.calls = Counter()

    def get(self, keys):
        if not keys:
            return []
        with self._call("get"):
            found = self.inner.get(keys)
            distinct = dict(zip(keys, found, strict=True)).values()
            self.read_units += sum(_units(_size(item), 4096) for item in distinct)
            return found

    def query(self, *args, **kwargs):
        with self._call("query"):
            page = self.inner.query(*args, **kwargs)
            self.read_units += _units(sum(map(_size, page.items)), 4096)
            return page

    def listing(self, index, group, **kwargs):
        with self._call("listing"):
            entries = self.inner.listing(index, group, **kwargs)
            size = sum(_entry_size(entry.key, index, group, entry.order) for entry in entries)
            self.read_units += _units(size, 4096) / 2
            return entries

    def update(self, change):
        with self._call("update"), self._billed([change]):
            return self.inner.update(change)

    def transact(self, changes):
        if not changes:
            return
        with self._call("transact"):
            if len(changes) == 1 and isinstance(changes[0], Check):
                self.read_units += _units(_size(*self.inner.get([changes[0].key])), 4096)
                self.inner.transact(changes)
                return
            with self._billed(changes, times=2 if len(changes) > 1 else 1):
                self.inner.transact(changes)

    def batch(self, changes):
        if changes:
            with self._call("batch"), self._billed(changes):
                self.inner.batch(changes)

    def put_blob(self, name, data):
        with self._call("put_blob"):
            self.inner.put_blob(name, data)

    def get_blob(self, name):
        with self._call("get_blob"):
            return self.inner.get_blob(name)

    def delete_blobs(self, prefix):
        with self._call("delete_blobs"):
            self.inner.delete_blobs(prefix)

    @contextmanager
    def _call(self, name):
        depth = self.waits + 1
        if self.delay:
            time.sleep(self.delay)
        with self._lock:
            self.calls[name] += 1
            try:
                yield
            finally:
                self.waits = max(self.waits, depth)

    @contextmanager
    def _billed(self, changes, times=1):
        olds = self.inner.get([change.key for change in changes])
        pairs = [(old, _after(change, old)) for change, old in zip(changes, olds, strict=True)]
        units = times * sum(_units(max(_size(old), _size(new)), 1024) for old, new in pairs)
        try:
            yield
        except ConditionFailed:
            self.write_units += units
            raise
        self.write_units += units
        self.index_write_units += sum(
            _units(size, 1024) for old, new in pairs for size in _index_writes(old, new)
        )


def _after(change, old):
    if isinstance(change, Delete | Check):
        return old if isinstance(change, Check) else None
    return Item(change.key, fields_after(change, old))


def _index_writes(old, new):
    """The size of each entry that is removed or added. One that moves is both."""
    return [_entry_size(*entry) for entry in _entries(old) ^ _entries(new)]


def _entries(item):
    fields = item.fields if item else {}
    return {
        (item.key, index, fields[f"{index}_group"], fields[f"{index}_order"])
        for index in INDEXES
        if f"{index}_group" in fields and f"{index}_order" in fields
    }


def _entry_size(key, index, group, order):
    return item_size(key, {f"{index}_group": group, f"{index}_order": order})


def _size(item):
    return item_size(*item) if item else 0


def _units(size, unit):
    return max(1, math.ceil(size / unit))

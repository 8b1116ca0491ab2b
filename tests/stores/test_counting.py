from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from tests.support.stores import CountingStore, dump
from turnkeep.stores import MemoryStore
from turnkeep.stores.protocol import ConditionFailed, Delete, Item, Key, Put, Update

A, B = Key("p", "a"), Key("p", "b")
HEAD = {"text": "x" * 2500, "user_group": "g", "user_order": "1"}


@pytest.fixture
def counted():
    store = CountingStore(MemoryStore())
    store.inner.transact([Put(A, HEAD)])
    return store


@pytest.mark.parametrize(
    ("changes", "table", "index"),
    [
        ([Put(B, {})], 1, 0),
        ([Update(A, {"n": 1})], 3, 0),
        ([Update(A, {"user_order": "2"})], 3, 2),
        ([Delete(A)], 3, 1),
        ([Update(A, {"n": 1}), Put(B, {})], 8, 0),
    ],
)
def test_writes_are_billed_on_whole_items(counted, changes, table, index):
    counted.transact(changes)
    assert (counted.write_units, counted.index_write_units) == (table, index)


def test_a_failed_condition_is_billed(counted):
    with pytest.raises(ConditionFailed):
        counted.update(Update(A, {"user_order": "2"}, expect={"n": 1}))
    assert (counted.write_units, counted.index_write_units) == (3, 0)


def test_gets_round_up_each_item_and_queries_their_sum(counted):
    counted.inner.transact([Put(B, {})])
    counted.get([A, B])
    counted.query("p", "a", "z", limit=9)
    counted.listing("user", "g", limit=9)
    assert (counted.read_units, counted.waits) == (2 + 1 + 0.5, 3)


def test_calls_side_by_side_are_one_wait(counted):
    together = Barrier(3)
    counted.delay = 0.2

    def read(_):
        together.wait()
        counted.get([A])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(read, range(3)))
    assert (counted.calls["get"], counted.waits) == (3, 1)


def test_a_dump_shows_every_item_and_blob(store):
    store.batch([Put(B, {}), Put(A, HEAD)])
    store.put_blob("name", b"data")
    assert dump(CountingStore(store)) == ([Item(A, HEAD), Item(B, {})], {"name": b"data"})

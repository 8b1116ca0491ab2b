"""The tests that every store must pass. Importing this needs pytest.

Subclass `StoreContract` in a class named `Test...`, with a fixture `store` that is empty.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from turnkeep.stores.protocol import (
    LAST,
    Change,
    Check,
    ConditionFailed,
    Delete,
    Index,
    Item,
    Key,
    Listed,
    Page,
    Put,
    Store,
    Update,
    Value,
)
from turnkeep.stores.scan import items_under

_A, _B, _C = Key("p", "a"), Key("p", "b"), Key("q", "a")
_RACERS = 8

_REFUSED: dict[str, Sequence[Change]] = {
    "large item": [Put(_A, {"text": "长" * 140_000})],
    "many changes": [Put(Key("p", str(n)), {}) for n in range(101)],
    "large transaction": [Put(Key("p", str(n)), {"text": "x" * 400_000}) for n in range(11)],
    "one key twice": [Put(_A, {}), Delete(_A)],
    "long partition": [Put(Key("p" * 2049, "a"), {})],
    "long sort key": [Put(Key("p", "长" * 342), {})],
    "empty sort key": [Put(Key("p", ""), {})],
    "empty index field": [Put(_A, {"user_group": "", "user_order": "1"})],
    "number in an index": [Put(_A, {"due_group": "g", "due_order": 1})],
    "39 digits": [Put(_A, {"n": 10**38 + 1})],
    "boolean": [Put(_A, {"n": True})],
    "lone surrogate": [Put(_A, {"text": "\ud800"})],
    "reserved field": [Update(_A, {"sk": "b"})],
}


class StoreContract:
    """Mix into a test class that has a `store` fixture."""

    def test_values_come_back_exactly(self, store: Store) -> None:
        fields: dict[str, Value] = {"status": "", "size": 1 - 10**38, "a.b #c": "长🙂\0'", "n": "1"}
        store.transact([Put(_A, fields)])
        [item] = store.get([_A])
        assert item == Item(_A, fields)
        assert type(item.fields["size"]) is int

    def test_get_answers_any_number_of_keys_in_the_order_asked(self, store: Store) -> None:
        stored = [Item(Key("many", str(n)), {"n": n}) for n in range(130)]
        store.batch([Put(*item) for item in stored])
        keys = [item.key for item in stored]
        assert store.get([_A, *keys[::-1], keys[5]]) == [None, *stored[::-1], stored[5]]
        assert store.get([]) == []

    def test_put_replaces_the_whole_item(self, store: Store) -> None:
        store.transact([Put(_A, {"old": 1})])
        store.transact([Put(_A, {"new": 2}, expect={"old": 1})])
        assert store.get([_A]) == [Item(_A, {"new": 2})]

    def test_update_sets_removes_and_defaults(self, store: Store) -> None:
        assert store.update(Update(_A, {}, defaults={"name": "x"})) == Item(_A, {"name": "x"})
        changed = store.update(Update(_A, {"count": 1}, defaults={"name": "y", "count": 9}))
        assert changed.fields == {"name": "x", "count": 1}
        assert store.update(Update(_A, {"name": None, "absent": None})).fields == {"count": 1}
        assert store.update(Update(_B, {})) == Item(_B, {})
        assert store.get([_A, _B]) == [Item(_A, {"count": 1}), Item(_B, {})]

    @pytest.mark.parametrize("expect", [{"n": 2}, {"n": "1"}, {"n": None}, {"n": 1, "other": 1}])
    def test_a_failed_condition_shows_the_item(
        self, store: Store, expect: dict[str, Value | None]
    ) -> None:
        store.transact([Put(_A, {"n": 1})])
        changes = Put(_A, {}, expect), Update(_A, {}, expect), Delete(_A, expect), Check(_A, expect)
        for change in changes:
            for transaction in ([change], [Put(_B, {}), change]):
                with pytest.raises(ConditionFailed) as failure:
                    store.transact(transaction)
                assert (failure.value.key, failure.value.current) == (_A, Item(_A, {"n": 1}))
        assert store.get([_A, _B]) == [Item(_A, {"n": 1}), None]

    def test_a_failed_update_creates_nothing(self, store: Store) -> None:
        with pytest.raises(ConditionFailed) as failure:
            store.update(Update(_A, {"n": 2}, expect={"n": 1}))
        assert [failure.value.current, *store.get([_A])] == [None, None]

    def test_a_transaction_names_its_first_failure_and_writes_nothing(self, store: Store) -> None:
        store.transact([Put(_A, {"n": 1})])
        with pytest.raises(ConditionFailed) as failure:
            store.transact([Delete(_A), Check(_C, {"n": 1}), Check(_B, {"n": 1})])
        assert failure.value.key == _C
        assert store.get([_A]) == [Item(_A, {"n": 1})]

    def test_a_transaction_applies_every_kind_of_change(self, store: Store) -> None:
        unseen = Key("r", "a")
        store.transact([Put(_A, {"n": 1}), Put(_B, {"n": 1})])
        store.transact([Delete(_A), Update(_B, {"m": 2}), Put(_C, {}), Check(unseen, {"n": None})])
        assert store.get([_A, _B, _C, unseen]) == [
            None,
            Item(_B, {"n": 1, "m": 2}),
            Item(_C, {}),
            None,
        ]

    def test_changes_with_nothing_to_do_succeed(self, store: Store) -> None:
        store.transact([])
        store.batch([])
        store.transact([Check(_A, {"n": None})])
        store.transact([Delete(_A)])
        store.transact([Check(_A, {}), Delete(_B)])
        assert store.get([_A, _B]) == [None, None]

    def test_query_reads_a_range_in_byte_order(self, store: Store) -> None:
        sorts = ["10", "2", "B", "a", "a\0", "a\0b", "ab", "\uffff", "🙂"]
        store.batch([Put(_C, {}), *(Put(Key("p", sort), {}) for sort in sorts[::-1])])

        def read(first: str, last: str, limit: int = 99, reverse: bool = False) -> list[str]:
            page = store.query("p", first, last, limit=limit, reverse=reverse)
            return [item.key.sort for item in page.items]

        assert read("", LAST) == sorts
        assert read("2", "a") == ["2", "B", "a"]
        assert read("a\0", "a" + LAST, limit=2, reverse=True) == ["ab", "a\0b"]
        assert store.query("p", "", LAST, limit=2).more
        for first, last in (("b", "a"), ("", ""), ("x", "y")):
            assert store.query("p", first, last, limit=1) == Page([], more=False)

    def test_a_range_over_a_megabyte_is_read_whole(self, store: Store) -> None:
        stored = [Item(Key("p", str(n)), {"text": "x" * 390_000}) for n in range(7)]
        store.batch([Put(*item) for item in stored])
        assert list(items_under(store, "p")) == stored

    @pytest.mark.parametrize("index", ["user", "tenant", "waiting", "due"])
    def test_an_index_follows_its_fields(self, store: Store, index: Index) -> None:
        group, order = f"{index}_group", f"{index}_order"
        store.batch([Put(key, {group: "g", order: key.sort}) for key in (_A, _B)])
        store.batch([Put(_C, {group: "g"}), Put(Key("r", "a"), {group: "h", order: "a"})])
        store.update(Update(_A, {order: "z"}))
        assert store.listing(index, "g", limit=9) == [Listed("b", _B), Listed("z", _A)]
        store.transact([Update(_A, {group: None}), Delete(_B)])
        assert store.listing(index, "g", limit=9) == []

    @pytest.mark.parametrize("reverse", [False, True])
    def test_a_listing_pages_through_equal_orders(self, store: Store, reverse: bool) -> None:
        entries = [Listed(str(n // 3), Key(f"p{n}", "a")) for n in range(7)]
        store.batch([Put(key, {"due_group": "g", "due_order": order}) for order, key in entries])
        seen = store.listing("due", "g", limit=2, reverse=reverse)
        for size in (2, 2, 1, 0):
            page = store.listing("due", "g", limit=2, after=seen[-1], reverse=reverse)
            assert len(page) == size
            seen += page
        assert sorted(seen) == entries
        assert [e.order for e in seen] == sorted((e.order for e in entries), reverse=reverse)

    def test_a_listing_resumes_after_an_entry_that_is_gone(self, store: Store) -> None:
        store.batch([Put(key, {"due_group": "g", "due_order": key.sort}) for key in (_A, _B)])
        store.batch([Delete(_A)])
        assert store.listing("due", "g", limit=9, after=Listed("a", _A)) == [Listed("b", _B)]

    def test_blobs_are_kept_and_deleted_by_prefix(self, store: Store) -> None:
        blobs = {"a%/1": bytes(range(256)) * 8192, "a%/长": b"2", "ab/1": b"", "A%/1": b"4"}
        store.put_blob("ab/1", b"replaced")
        for name, data in blobs.items():
            store.put_blob(name, data)
        assert {name: store.get_blob(name) for name in blobs} == blobs
        store.delete_blobs("a%/")
        store.delete_blobs("nothing/")
        assert [store.get_blob(name) for name in blobs] == [None, None, b"", b"4"]

    @pytest.mark.parametrize("case", _REFUSED)
    def test_what_dynamodb_would_refuse_is_refused(self, store: Store, case: str) -> None:
        with pytest.raises(ValueError, match=r"\w"):
            store.transact(_REFUSED[case])
        assert list(items_under(store, "p")) == []

    def test_an_update_cannot_grow_an_item_past_the_limit(self, store: Store) -> None:
        item = store.update(Update(_A, {"first": "x" * 300_000}))
        with pytest.raises(ValueError, match=r"\w"):
            store.update(Update(_A, {"second": "x" * 300_000}))
        assert store.get([_A]) == [item]

    def test_a_batch_refuses_conditions_and_repeated_keys(self, store: Store) -> None:
        for last in (Put(_B, {}, expect={"n": None}), Put(_A, {})):
            with pytest.raises(ValueError, match=r"\w"):
                store.batch([Put(_A, {}), last])
        assert store.get([_A, _B]) == [None, None]

    def test_one_racer_wins_a_condition(self, store: Store) -> None:
        def claim(racer: int) -> Item | None:
            try:
                return store.update(Update(_A, {"holder": racer}, expect={"holder": None}))
            except ConditionFailed as failure:
                return failure.current

        assert _race(claim) == store.get([_A]) * _RACERS

    def test_racing_transactions_lose_nothing(self, store: Store) -> None:
        def append(racer: int) -> Item:
            count = 0
            while True:
                entry = Item(Key("log", str(count)), {"racer": racer})
                try:
                    store.transact(
                        [Put(*entry), Update(_A, {"n": count + 1}, {"n": count or None})]
                    )
                    return entry
                except ConditionFailed:
                    count += 1

        appended = _race(append)
        assert list(items_under(store, "log")) == sorted(filter(None, appended))
        assert store.get([_A]) == [Item(_A, {"n": _RACERS})]


def _race(run: Callable[[int], Item | None]) -> list[Item | None]:
    start = Barrier(_RACERS)

    def racer(number: int) -> Item | None:
        start.wait()
        return run(number)

    with ThreadPoolExecutor(_RACERS) as threads:
        return list(threads.map(racer, range(_RACERS)))

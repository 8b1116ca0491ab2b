"""What a store must do: keep flat items under sorted keys, write conditionally, hold blobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

# The format of every stored record, kept in its field `v`.
FORMAT = 1

# The most changes in one `transact`.
TRANSACTION_SIZE = 100

# Sorts after every key that starts with the text that it is added to.
LAST = "\U0010ffff"

Value: TypeAlias = str | int

# Each named field must have this value; `None` means that the field, or the item, is absent.
Expect: TypeAlias = Mapping[str, Value | None]

# An item is in an index while it has the string fields `<index>_group` and `<index>_order`.
Index: TypeAlias = Literal["user", "tenant", "waiting", "due"]


class Key(NamedTuple):
    """An item's place. Sort keys are ordered by their UTF-8 bytes."""

    partition: str
    sort: str


class Item(NamedTuple):
    """A stored item. One with a field `ttl` may vanish any time after that epoch second."""

    key: Key
    fields: dict[str, Value]


class Page(NamedTuple):
    """Items in order. While `more` is true there may be others after the last."""

    items: list[Item]
    more: bool


class Listed(NamedTuple):
    """An entry of an index."""

    order: str
    key: Key


@dataclass(frozen=True, slots=True)
class Put:
    """Write a whole item."""

    key: Key
    fields: Mapping[str, Value]
    expect: Expect = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Update:
    """Change some fields, creating the item if need be.

    `None` removes a field. `defaults` are set only where the field is absent.
    """

    key: Key
    fields: Mapping[str, Value | None]
    expect: Expect = field(default_factory=dict)
    defaults: Mapping[str, Value] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Delete:
    """Remove an item, if it is there."""

    key: Key
    expect: Expect = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Check:
    """Write nothing, but fail the transaction unless the expectation holds."""

    key: Key
    expect: Expect


Change: TypeAlias = Put | Update | Delete | Check


class ConditionFailed(Exception):
    """Nothing was written, because the item at `key` is `current` and not as expected.

    A write whose reply was lost is repeated, and can then fail on its own result. A writer
    tells that case apart by a token of its own in `current`.
    """

    def __init__(self, key: Key, current: Item | None) -> None:
        super().__init__("a write's condition did not hold")
        self.key = key
        self.current = current


@runtime_checkable
class Store(Protocol):
    """Safe to share between threads. Any call may raise `StorageUnavailable`."""

    def get(self, keys: Sequence[Key]) -> list[Item | None]:
        """The latest state of each item, in the order asked. Any number of keys."""

    def query(
        self, partition: str, first: str, last: str, *, limit: int, reverse: bool = False
    ) -> Page:
        """The latest items with `first <= sort <= last`. May see half of a transaction."""

    def listing(
        self,
        index: Index,
        group: str,
        *,
        limit: int,
        after: Listed | None = None,
        reverse: bool = False,
    ) -> list[Listed]:
        """A group's entries by order; fewer than `limit` only at the end. May lag writes."""

    def update(self, change: Update) -> Item:
        """Apply one change and return the item as it now is, or raise `ConditionFailed`."""

    def transact(self, changes: Sequence[Change]) -> None:
        """Apply all changes, each to its own item, or none and raise `ConditionFailed`.

        The error names the first change that failed. One change costs a plain write.
        """

    def batch(self, changes: Sequence[Put | Delete]) -> None:
        """Apply any number of unconditional changes, in no order and not atomically."""

    def put_blob(self, name: str, data: bytes) -> None:
        """Keep bytes that are too large for an item."""

    def get_blob(self, name: str) -> bytes | None:
        """A blob, or `None` if there is none."""

    def delete_blobs(self, prefix: str) -> None:
        """Remove every blob whose name starts with `prefix`."""

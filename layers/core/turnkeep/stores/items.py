"""What every store holds to: DynamoDB's limits, the format stamp, and what a change means."""

from collections.abc import Mapping, Sequence
from typing import get_args

from turnkeep.errors import StorageUnavailable
from turnkeep.stores.protocol import (
    FORMAT,
    TRANSACTION_SIZE,
    Change,
    Check,
    ConditionFailed,
    Delete,
    Index,
    Item,
    Key,
    Put,
    Update,
    Value,
)

INDEXES: tuple[Index, ...] = get_args(Index)
PARTITION_FIELD, SORT_FIELD, FORMAT_FIELD = "session_id", "sk", "v"

ITEM_BYTES = 400 * 1024
PAGE_BYTES = 1024 * 1024
_TRANSACTION_BYTES = 4 * 1024 * 1024
_PARTITION_BYTES, _SORT_BYTES, _BLOB_NAME_BYTES = 2048, 1024, 1024
_INTEGER_BOUND = 10**38

_RESERVED = frozenset({PARTITION_FIELD, SORT_FIELD, FORMAT_FIELD, ""})
_INDEX_FIELD_BYTES = {
    f"{index}_{part}": most
    for index in INDEXES
    for part, most in (("group", _PARTITION_BYTES), ("order", _SORT_BYTES))
}


def unstamped(key: Key, stored: dict[str, Value]) -> Item:
    """The item that a stored record stands for, unless its format is newer than ours."""
    version = int(stored.pop(FORMAT_FIELD, FORMAT))
    if version > FORMAT:
        raise StorageUnavailable(
            f"The store holds a record of format {version}, and this turnkeep reads up to "
            f"format {FORMAT}. Upgrade turnkeep.",
            retryable=False,
        )
    return Item(key, stored)


def require_expected(change: Change, current: Item | None) -> None:
    """Raise `ConditionFailed` unless the item is as the change expects."""
    fields = current.fields if current else {}
    if any(fields.get(name) != value for name, value in change.expect.items()):
        raise ConditionFailed(change.key, current)


def fields_after(change: Put | Update, current: Item | None) -> dict[str, Value]:
    """The fields that a change leaves."""
    if isinstance(change, Put):
        return dict(change.fields)
    merged = {**change.defaults, **(current.fields if current else {}), **change.fields}
    return {name: value for name, value in merged.items() if value is not None}


def item_size(key: Key, fields: Mapping[str, Value]) -> int:
    """The bytes that DynamoDB counts for an item, with its key and its stamp."""
    whole = {**fields, PARTITION_FIELD: key.partition, SORT_FIELD: key.sort, FORMAT_FIELD: FORMAT}
    return sum(_size(name) + _size(value) for name, value in whole.items())


def check_item(key: Key, fields: Mapping[str, Value]) -> int:
    """The size of an item that DynamoDB would take."""
    size = item_size(key, fields)
    if size > ITEM_BYTES:
        raise ValueError(f"An item of {size} bytes is over 400 KB. Put its bulk in a blob.")
    return size


def check_key(key: Key) -> None:
    """Refuse a key that DynamoDB would."""
    _check_text("A partition key", key.partition, _PARTITION_BYTES)
    _check_text("A sort key", key.sort, _SORT_BYTES)


def check_query(partition: str, first: str, last: str, limit: int) -> None:
    """Refuse a query that DynamoDB would. Its bounds may be empty."""
    _check_text("A partition key", partition, _PARTITION_BYTES)
    for bound in filter(None, (first, last)):
        _check_text("A query's bound", bound, _SORT_BYTES)
    _check_limit(limit)


def check_listing(index: Index, group: str, limit: int) -> None:
    """Refuse a listing that DynamoDB would."""
    if index not in INDEXES:
        raise ValueError(f"There is no index {index!r}. Use one of {', '.join(INDEXES)}.")
    _check_text("A group", group, _PARTITION_BYTES)
    _check_limit(limit)


def check_blob_name(name: str) -> None:
    """Refuse a name that S3 would."""
    _check_text("A blob's name", name, _BLOB_NAME_BYTES)


def check_transaction(changes: Sequence[Change]) -> None:
    """Refuse a transaction that DynamoDB would."""
    if len(changes) > TRANSACTION_SIZE:
        raise ValueError(f"A transaction takes {TRANSACTION_SIZE} changes, not {len(changes)}.")
    if (size := _check_changes(changes)) > _TRANSACTION_BYTES:
        raise ValueError(f"A transaction of {size} bytes is over 4 MB. Split it.")


def check_batch(changes: Sequence[Put | Delete]) -> None:
    """Refuse a batch that DynamoDB would, before any of it is written."""
    if any(change.expect or not isinstance(change, Put | Delete) for change in changes):
        raise ValueError("A batch takes only unconditional puts and deletes. Use transact.")
    _check_changes(changes)


def _check_changes(changes: Sequence[Change]) -> int:
    if len({change.key for change in changes}) < len(changes):
        raise ValueError("Two changes name one key. Merge them.")
    return sum(map(_check_change, changes))


def _check_change(change: Change) -> int:
    check_key(change.key)
    _check_fields(change.expect, none_allowed=True)
    if isinstance(change, Delete | Check):
        return 0
    _check_fields(change.fields, none_allowed=isinstance(change, Update))
    if isinstance(change, Update):
        _check_fields(change.defaults, none_allowed=False)
    return check_item(change.key, fields_after(change, None))


def _check_fields(fields: Mapping[str, Value | None], *, none_allowed: bool) -> None:
    for name, value in fields.items():
        if name in _RESERVED:
            raise ValueError(f"The field name {name!r} is the store's own. Choose another.")
        if value is None and none_allowed:
            continue
        if name in _INDEX_FIELD_BYTES:
            _check_text(f"The index field {name!r}", value, _INDEX_FIELD_BYTES[name])
        elif not (isinstance(value, str) or (type(value) is int and abs(value) < _INTEGER_BOUND)):
            raise ValueError(
                f"The field {name!r} must be text or an integer of at most 38 digits; "
                f"this {type(value).__name__} is neither."
            )


def _check_text(what: str, text: object, most: int) -> None:
    if not (isinstance(text, str) and 0 < _size(text) <= most):
        raise ValueError(f"{what} must be text of 1 to {most} bytes.")


def _check_limit(limit: int) -> None:
    if limit < 1:
        raise ValueError(f"A limit must be at least 1, not {limit}.")


def _size(value: Value) -> int:
    if isinstance(value, int):
        return (len(str(value).strip("0")) + 1) // 2 + 1
    return len(value) if value.isascii() else len(value.encode())

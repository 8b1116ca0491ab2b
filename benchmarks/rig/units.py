"""What DynamoDB bills for a request, by AWS's published rules, whoever sent it.

Items and requests are in the API's own shapes.
"""

import base64
import math
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

Json = dict[str, Any]
# Sends an operation to DynamoDB, without being billed for it.
Ask = Callable[[str, Json], Json]

_WRITE_BYTES, _READ_BYTES = 1024, 4096


class Write(NamedTuple):
    table: str
    key: Json


class Meter:
    """Bills requests as `table`, `index` and `usage` write units, and `read` units."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._tables: dict[str, Json] = {}

    def begin(self, operation: str, request: Json) -> Callable[[], Counter[str]]:
        """Call this before the request is applied, and what it returns afterwards.

        A write is billed by the larger of the item before and after, even if its condition fails.
        """
        writes = list(self._writes(operation, request))
        olds = [self._item(*write) for write in writes]
        times = 2 if operation.startswith("Transact") else 1

        def bill() -> Counter[str]:
            units: Counter[str] = Counter(read=times * sum(self._reads(operation, request)))
            for write, old in zip(writes, olds, strict=True):
                new = self._item(*write)
                size = max(item_size(old), item_size(new))
                units[_account(write.key)] += times * _units(size, _WRITE_BYTES)
                units["index"] += sum(self._index_writes(write.table, old, new))
            return +units

        return bill

    def _writes(self, operation: str, request: Json) -> Iterator[Write]:
        if operation in ("PutItem", "UpdateItem", "DeleteItem"):
            yield self._write(request["TableName"], request)
        elif operation == "TransactWriteItems":
            for (action,) in map(dict.values, request["TransactItems"]):
                yield self._write(action["TableName"], action)
        elif operation == "BatchWriteItem":
            for table, actions in request["RequestItems"].items():
                yield from (self._write(table, action) for (action,) in map(dict.values, actions))

    def _write(self, table: str, action: Json) -> Write:
        item = action.get("Key") or action["Item"]
        return Write(table, {name: item[name] for name in _key_names(self._table(table))})

    def _reads(self, operation: str, request: Json) -> Iterator[float]:
        if operation == "GetItem":
            yield _read_units(request, self._item(request["TableName"], request["Key"]))
        elif operation == "BatchGetItem":
            for table, part in request["RequestItems"].items():
                yield from (_read_units(part, self._item(table, key)) for key in part["Keys"])
        elif operation == "Query":
            yield _read_units(request, *self._ask("Query", _unfiltered(request))["Items"])
        elif operation in ("Scan", "TransactGetItems") or "Execute" in operation:
            raise ValueError(f"The meter has no rule for {operation}.")

    def _index_writes(self, table: str, old: Json, new: Json) -> Iterator[int]:
        described = self._table(table)
        for index in described.get("GlobalSecondaryIndexes", ()):
            before, after = (_entry(described, index, item) for item in (old, new))
            if before == after:
                continue
            stays = all(before.get(name) == after.get(name) for name in _key_names(index))
            sizes = [item_size(entry) for entry in (before, after) if entry]
            yield from (_units(size, _WRITE_BYTES) for size in ([max(sizes)] if stays else sizes))

    def _item(self, table: str, key: Json) -> Json:
        request = {"TableName": table, "Key": key, "ConsistentRead": True}
        return self._ask("GetItem", request).get("Item", {})

    def _table(self, name: str) -> Json:
        if name not in self._tables:
            self._tables[name] = self._ask("DescribeTable", {"TableName": name})["Table"]
        return self._tables[name]


def item_size(item: Json) -> int:
    return sum(len(name.encode()) + _value_size(value) for name, value in item.items())


def _value_size(typed: Json) -> int:
    ((kind, value),) = typed.items()
    match kind:
        case "S":
            return len(value.encode())
        case "B":
            return len(base64.b64decode(value))
        case "N":
            digits = "".join(map(str, Decimal(value).as_tuple().digits)).strip("0")
            return math.ceil(len(digits) / 2) + 1
        case "L":
            return 3 + len(value) + sum(map(_value_size, value))
        case "M":
            return 3 + len(value) + item_size(value)
        case "SS" | "NS" | "BS":
            return sum(_value_size({kind[0]: member}) for member in value)
    return 1


def _entry(table: Json, index: Json, item: Json) -> Json:
    """What an index holds for an item."""
    if not all(name in item for name in _key_names(index)):
        return {}
    projection = index["Projection"]
    if projection["ProjectionType"] == "ALL":
        return item
    names = {*_key_names(table), *_key_names(index), *projection.get("NonKeyAttributes", ())}
    return {name: item[name] for name in names & item.keys()}


def _unfiltered(query: Json) -> Json:
    """A query is billed for whole items, whatever it then leaves out."""
    dropped = ("ProjectionExpression", "FilterExpression", "Select")
    whole = {name: value for name, value in query.items() if name not in dropped}
    for aliases in ("ExpressionAttributeNames", "ExpressionAttributeValues"):
        given = whole.pop(aliases, {})
        if used := {a: given[a] for a in given if a in query["KeyConditionExpression"]}:
            whole[aliases] = used
    return whole


def _account(key: Json) -> str:
    """turnkeep notes usage in partitions of its own. No peer records any."""
    return "usage" if key.get("session_id", {}).get("S", "").startswith("inbox/") else "table"


def _key_names(table_or_index: Json) -> list[str]:
    return [part["AttributeName"] for part in table_or_index["KeySchema"]]


def _read_units(request: Json, *items: Json) -> float:
    whole = _units(sum(map(item_size, items)), _READ_BYTES)
    return whole if request.get("ConsistentRead") else whole / 2


def _units(size: int, unit: int) -> int:
    return max(1, math.ceil(size / unit))

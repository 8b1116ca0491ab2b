"""Items and changes in the shapes of DynamoDB's API."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from turnkeep.stores.items import FORMAT_FIELD, INDEXES, PARTITION_FIELD, SORT_FIELD, unstamped
from turnkeep.stores.protocol import FORMAT, Change, Check, Delete, Item, Key, Put, Update, Value

Attributes: TypeAlias = dict[str, dict[str, str]]
Request: TypeAlias = dict[str, Any]


def attribute(value: Value) -> dict[str, str]:
    """A value with its type."""
    return {"S": value} if isinstance(value, str) else {"N": str(value)}


def key_attributes(key: Key) -> Attributes:
    """A key as DynamoDB takes it."""
    return {PARTITION_FIELD: {"S": key.partition}, SORT_FIELD: {"S": key.sort}}


def item_attributes(key: Key, fields: Mapping[str, Value]) -> Attributes:
    """A whole item as DynamoDB takes it, stamped."""
    stamped = {**fields, FORMAT_FIELD: FORMAT}
    return {name: attribute(value) for name, value in stamped.items()} | key_attributes(key)


def read_key(attributes: Attributes) -> Key:
    """The key of an item that DynamoDB returned."""
    return Key(attributes[PARTITION_FIELD]["S"], attributes[SORT_FIELD]["S"])


def read_item(attributes: Attributes) -> Item:
    """An item that DynamoDB returned."""
    fields: dict[str, Value] = {
        name: typed["S"] if "S" in typed else int(typed["N"])
        for name, typed in attributes.items()
        if name not in (PARTITION_FIELD, SORT_FIELD)
    }
    return unstamped(read_key(attributes), fields)


def action(table: str, change: Change) -> tuple[str, Request]:
    """A change's name in a transaction, and its request, which also serves a plain write."""
    aliases = _Aliases()
    request: Request = {"TableName": table}
    if isinstance(change, Put):
        request["Item"] = item_attributes(change.key, change.fields)
    else:
        request["Key"] = key_attributes(change.key)
    if isinstance(change, Update):
        request["UpdateExpression"] = _update_expression(change, aliases)
    if change.expect or isinstance(change, Update | Check):
        request["ConditionExpression"] = _condition_expression(change, aliases)
        request["ReturnValuesOnConditionCheckFailure"] = "ALL_OLD"
        request["ExpressionAttributeNames"] = {alias: name for name, alias in aliases.names.items()}
        request["ExpressionAttributeValues"] = {
            alias: attribute(value) for value, alias in aliases.values.items()
        }
    return _ACTIONS[type(change)], request


def table_definition(table: str) -> Request:
    """The request that creates the table."""
    index_keys = {index: (f"{index}_group", f"{index}_order") for index in INDEXES}
    keys = [(PARTITION_FIELD, SORT_FIELD), *index_keys.values()]
    return {
        "TableName": table,
        "BillingMode": "PAY_PER_REQUEST",
        "AttributeDefinitions": [
            {"AttributeName": name, "AttributeType": "S"} for pair in keys for name in pair
        ],
        "KeySchema": _key_schema(PARTITION_FIELD, SORT_FIELD),
        "GlobalSecondaryIndexes": [
            {
                "IndexName": index,
                "KeySchema": _key_schema(*pair),
                "Projection": {"ProjectionType": "KEYS_ONLY"},
            }
            for index, pair in index_keys.items()
        ],
    }


_ACTIONS = {Put: "Put", Update: "Update", Delete: "Delete", Check: "ConditionCheck"}


class _Aliases:
    """Stand-ins for every name and value, since hundreds of plain words are reserved."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.values: dict[Value, str] = {}

    def name(self, name: str) -> str:
        return self.names.setdefault(name, f"#n{len(self.names)}")

    def value(self, value: Value) -> str:
        return self.values.setdefault(value, f":v{len(self.values)}")


def _update_expression(change: Update, aliases: _Aliases) -> str:
    sets, removals = [], []
    for name, value in {**change.fields, FORMAT_FIELD: FORMAT}.items():
        if value is None:
            removals.append(aliases.name(name))
        else:
            sets.append(f"{aliases.name(name)} = {aliases.value(value)}")
    for name, value in change.defaults.items():
        if name not in change.fields:
            alias = aliases.name(name)
            sets.append(f"{alias} = if_not_exists({alias}, {aliases.value(value)})")
    return f"SET {', '.join(sets)}" + (f" REMOVE {', '.join(removals)}" if removals else "")


def _condition_expression(change: Change, aliases: _Aliases) -> str:
    terms = [
        f"attribute_not_exists({aliases.name(name)})"
        if value is None
        else f"{aliases.name(name)} = {aliases.value(value)}"
        for name, value in change.expect.items()
    ]
    # Without this, an update would stamp a record of a newer format as one of ours.
    stamp = aliases.name(FORMAT_FIELD)
    readable = f"attribute_not_exists({stamp}) OR {stamp} <= {aliases.value(FORMAT)}"
    return " AND ".join([*terms, f"({readable})"]) if terms else readable


def _key_schema(partition: str, sort: str) -> list[dict[str, str]]:
    return [
        {"AttributeName": partition, "KeyType": "HASH"},
        {"AttributeName": sort, "KeyType": "RANGE"},
    ]

"""Attributes as DynamoDB's own tools write them, each wrapped in its type: `{"S": "text"}`."""

import json
from decimal import Decimal
from typing import Any

from turnkeep.errors import InvalidRequest


def untyped(attribute: Any, name: str) -> Any:
    """The plain JSON value of an attribute."""
    from boto3.dynamodb.types import TypeDeserializer

    try:
        return json.loads(json.dumps(TypeDeserializer().deserialize(attribute), default=_number))
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError):
        raise InvalidRequest(f"`{name}` is not a DynamoDB attribute that JSON can hold.") from None


def _number(value: object) -> int | float:
    if not isinstance(value, Decimal):
        raise TypeError(value)
    return int(value) if value == int(value) else float(value)

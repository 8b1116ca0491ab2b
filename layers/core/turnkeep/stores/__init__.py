"""Stores read and write conditionally. Rules about sessions live above them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turnkeep.stores.protocol import Store

if TYPE_CHECKING:
    from turnkeep.stores.dynamo import DynamoStore
    from turnkeep.stores.sqlite import MemoryStore, SqliteStore

__all__ = ["DynamoStore", "MemoryStore", "SqliteStore", "Store"]

_MODULES = {"DynamoStore": "dynamo", "MemoryStore": "sqlite", "SqliteStore": "sqlite"}


def __getattr__(name: str) -> Any:
    """Import a store when it is asked for, so that a process loads only the one that it uses."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

"""Runs one SQLite query, as a script: a JSON request on stdin, and a JSON reply on stdout."""

import faulthandler
import json
import sqlite3
import sys
from itertools import islice
from typing import Any

_HEAP_BYTES = 64 * 1024 * 1024
_VALUE_BYTES = 16 * 1024 * 1024

# `query_only` stops every write to the database. These reach beyond it; VACUUM attaches too.
_DENIED = {sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_SAVEPOINT}
_DENIED_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
# Full-text tables read the first two by themselves.
_READING_PRAGMAS = {"data_version", "page_size", "table_info", "foreign_key_list", "index_list"}


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    denied = (
        action in _DENIED
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() not in _READING_PRAGMAS)
        or (action == sqlite3.SQLITE_FUNCTION and second in _DENIED_FUNCTIONS)
    )
    return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK


def _text(value: object, length: int | None) -> str | None:
    if value is None:
        return None
    if isinstance(value, bytes):
        return f"[{len(value)} bytes]"
    # 15 digits, as SQLite itself prints: a sum of prices reads 523.06, not 523.0600000000003.
    return f"{value:.15g}" if isinstance(value, float) else str(value)[:length]


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    connection = sqlite3.connect(request["uri"], uri=True, isolation_level=None)
    for pragma in ("query_only = ON", "temp_store = MEMORY", f"hard_heap_limit = {_HEAP_BYTES}"):
        connection.execute(f"PRAGMA {pragma}")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _VALUE_BYTES)
    connection.set_authorizer(_authorize)
    cursor = connection.execute(request["sql"])
    if cursor.description is None:
        return {"error": "the statement is not a query"}
    columns = [column[0] for column in cursor.description]
    rows = islice(cursor, request["limit"] if len(columns) <= request["width"] else 0)
    return {"columns": columns, "rows": [[_text(v, request["length"]) for v in r] for r in rows]}


def _main() -> None:
    request = json.load(sys.stdin)
    # The parent ends a slow query. This ends it if the parent was killed first.
    faulthandler.dump_traceback_later(request["timeout"] + 1, exit=True)
    try:
        reply = _answer(request)
    except sqlite3.Error as error:
        reply = {"error": str(error)}
    except MemoryError:
        reply = {"error": f"it needs more than {_HEAP_BYTES >> 20} MB of memory"}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    _main()

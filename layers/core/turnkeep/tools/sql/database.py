"""What the SQL tools need of a database."""

from typing import NamedTuple, Protocol

from turnkeep.tools.protocol import ToolError

COLUMNS = 100
VALUE_LENGTH = 2000


class Rows(NamedTuple):
    """A result as text. A value longer than `VALUE_LENGTH` arrives cut to one character more."""

    columns: list[str]
    rows: list[list[str | None]]


class Database(Protocol):
    """Opens a read-only connection for each call, and raises `ToolError` on any failure."""

    def schema(self) -> str:
        """The dialect, and the tables as SQL."""

    def query(self, sql: str, limit: int) -> Rows:
        """The first `limit` rows of one statement."""


def refused(reason: str) -> ToolError:
    """The error for a statement that the database would not run."""
    return ToolError(f"The query failed: {reason[:VALUE_LENGTH]}\nSend one read-only SELECT.")


def too_slow(timeout: float) -> ToolError:
    """The error for a statement that was stopped."""
    return ToolError(f"The query was stopped at its time limit of {timeout:g} s. Make it cheaper.")


def check_width(columns: list[str]) -> None:
    """Refuse a result so wide that even its cut values would be large."""
    if len(columns) > COLUMNS:
        raise refused(f"it has {len(columns)} columns, and the limit is {COLUMNS}")

"""Ids of messages and turns. Each holds a position, so it is found with no index."""

import re
import secrets
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ID = re.compile(r"(msg|turn)_(0|[1-9][0-9]{0,8})_([0-9a-f]{8,16})")


def new_token() -> str:
    return secrets.token_hex(8)


def message_id(position: int, tag: str) -> str:
    return f"msg_{position}_{tag}"


def turn_id(position: int, nonce: str) -> str:
    """`position` is that of the turn's first message, or 0 for a turn that was queued."""
    return f"turn_{position}_{nonce}"


def split_id(kind: str, text: object) -> tuple[int, str] | None:
    """The position and the random part, if `text` is an id of ours of that kind."""
    match = _ID.fullmatch(text) if isinstance(text, str) else None
    return (int(match[2]), match[3]) if match and match[1] == kind else None


def to_datetime(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def to_timestamp(microseconds: int) -> str:
    """A stored time as the API shows it."""
    return to_datetime(microseconds).isoformat(timespec="microseconds").replace("+00:00", "Z")


def from_datetime(moment: datetime) -> int:
    """The stored form of a time. One with no zone is taken as UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)

"""Ids of responses and items. Each says where its object is, so none needs an index."""

import base64
import re
import secrets
import zlib
from collections.abc import Mapping
from typing import Any

from turnkeep.core import ids
from turnkeep.errors import NotFound
from turnkeep.http.request import Request
from turnkeep.rules.jsontext import to_json
from turnkeep.rules.names import Address, digest

CONVERSATION = "conv_"
# A session that holds responses which are in no conversation.
THREAD = "thread_"

_RESPONSE = re.compile(r"resp_(\d+_[0-9a-f]+)_([\w-]+)", re.ASCII)
_ITEM = re.compile(r"(?:msg|fc|fco)_(\d+_[0-9a-f]+)(?:_[0-9a-f]+)?", re.ASCII)


def session_id(prefix: str, key: str | None = None) -> str:
    """The id of a new session. With an idempotency key, every retry arrives at the same one."""
    made = base64.urlsafe_b64decode(digest(prefix, key)).hex() if key else secrets.token_hex(15)
    return prefix + made


def is_thread(address: Address) -> bool:
    return re.fullmatch(f"{THREAD}[0-9a-f]{{30}}", address.id) is not None


def response_id(address: Address, turn_id: str) -> str:
    session = base64.urlsafe_b64encode(address.id.encode()).decode().rstrip("=")
    return f"resp_{turn_id.removeprefix('turn_')}_{session}"


def locate_response(request: Request, text: str) -> tuple[Address, str]:
    """A response's session and turn. The id names no owner, so it reaches only the caller's."""
    try:
        if match := _RESPONSE.fullmatch(text):
            session = base64.urlsafe_b64decode(match[2] + "==").decode()
            return request.address(session), f"turn_{match[1]}"
    except ValueError:
        pass
    raise no_response(text)


def no_response(text: str) -> NotFound:
    return NotFound(f"There is no response `{text[:200]}`.")


def item_id(prefix: str, message_id: str) -> str:
    return prefix + message_id.removeprefix("msg")


def call_item_id(message_id: str, call: Mapping[str, Any]) -> str:
    """It does not count the call's place, which changes when an earlier call is deleted."""
    mark = zlib.crc32(to_json([call.get("id"), call["function"]["name"]]).encode())
    return f"{item_id('fc', message_id)}_{mark:08x}"


def position_of(text: str) -> int:
    """The position of the message that holds an item."""
    match = _ITEM.fullmatch(text)
    if match and (parts := ids.split_id("msg", f"msg_{match[1]}")):
        return parts[0]
    raise no_item(text)


def no_item(text: str) -> NotFound:
    return NotFound(f"There is no item `{text[:200]}`.")

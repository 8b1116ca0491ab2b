"""The date and time tools, which every tenant has."""

import os
from datetime import datetime
from zoneinfo import ZoneInfo

from turnkeep.tools.function import tool
from turnkeep.tools.protocol import ToolError

# Written out, so that neither the API nor the tool's Lambda builds a pydantic model to start.
_ZONE_PARAMETERS = {
    "type": "object",
    "properties": {
        "timezone": {
            "type": "string",
            "description": "An IANA name such as Asia/Shanghai. Leave it out for local time.",
        }
    },
    "additionalProperties": False,
}


@tool(idempotent=True, timeout=10)
def get_date() -> str:
    """Get today's date, as YYYY-MM-DD."""
    return _now(None).date().isoformat()


@tool(idempotent=True, timeout=10, parameters=_ZONE_PARAMETERS)
def get_current_time(timezone: str | None = None) -> str:
    """Get the current date, time and day of the week in a time zone."""
    now = _now(timezone)
    return f"{now.isoformat(timespec='seconds')} ({now:%A}, {now.tzinfo})"


def _now(timezone: str | None) -> datetime:
    name = timezone or os.environ.get("TURNKEEP_TIMEZONE") or "UTC"
    try:
        return datetime.now(ZoneInfo(name))
    except (KeyError, ValueError, OSError, TypeError):
        source = "`timezone`" if timezone else "TURNKEEP_TIMEZONE"
        raise ToolError(
            f"{source} is {name!r:.80}, which is not a time zone. "
            "Use an IANA name such as Europe/Paris."
        ) from None

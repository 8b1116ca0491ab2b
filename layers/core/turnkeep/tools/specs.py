"""What a tool may be called, and how long it may run."""

import re
from collections.abc import Iterable

from turnkeep.errors import InvalidRequest
from turnkeep.tools.protocol import Runnable

DEFAULT_TIMEOUT = 30
LONGEST_TIMEOUT = 900  # Lambda's own limit.


def check_tool(name: object, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Refuse a name that providers would refuse, or a time limit that cannot be kept."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise InvalidRequest(
            f"{name!r} cannot name a tool. Give a `name` of 1 to 64 letters, digits, `_` or `-`.",
            param="name",
        )
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise InvalidRequest(
            f"`timeout` must be above 0 and at most {LONGEST_TIMEOUT} seconds.", param="timeout"
        )


def by_name(tools: Iterable[Runnable]) -> dict[str, Runnable]:
    """Index tools, refusing two of one name."""
    named: dict[str, Runnable] = {}
    for tool in tools:
        if named.setdefault(tool.spec.name, tool) is not tool:
            raise InvalidRequest(f"Two tools are named `{tool.spec.name}`. Rename one of them.")
    return named

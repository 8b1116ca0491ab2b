"""What the turn needs of a tool, wherever it runs."""

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class ToolContext:
    """Who is calling. It comes from turnkeep, never from the model.

    `call_key` is unique to one call, and the same if that call is repeated.
    """

    tenant: str
    user: str
    session_id: str
    call_key: str


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """What the model is told of a tool, and how the tool may be run.

    A `client` tool is carried out by the caller. An `idempotent` one may run again after a crash.
    """

    name: str
    description: str
    parameters: dict[str, Any]
    idempotent: bool = False
    timeout: float = 30
    client: bool = False


class ToolError(Exception):
    """A tool failed. The message is shown to the model as the call's result."""


class Runnable(Protocol):
    """A tool that the turn can run. Safe to share between threads."""

    @property
    def spec(self) -> ToolSpec: ...

    def run(self, arguments: dict[str, Any], context: ToolContext) -> str:
        """Run once, never retrying, and return the result as text, or raise `ToolError`."""

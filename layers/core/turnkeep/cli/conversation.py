"""What `chat` needs of a session, whether its turns run here or behind a URL."""

from collections.abc import Iterator
from typing import Any, Protocol

# The name and the data of each event, ending with `turn.finished`.
Events = Iterator[tuple[str, dict[str, Any]]]


class Conversation(Protocol):
    """One session. `cancel` is called from another thread than the one that reads events."""

    # Whether the caller can answer a `server` approval.
    is_staff: bool

    def send(self, content: str) -> Events: ...

    def resume(self, turn_id: str, results: list[dict[str, Any]]) -> Events: ...

    def get_turn(self, turn_id: str) -> dict[str, Any]: ...

    def cancel(self, turn_id: str) -> None: ...

    def close(self) -> None: ...

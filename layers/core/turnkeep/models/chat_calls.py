"""Tool calls put together from Chat Completions deltas, however a provider numbers them."""

import json
from dataclasses import dataclass, field
from typing import Any

from turnkeep.models.dialect import Json, arguments_text


@dataclass(slots=True)
class Call:
    """A tool call, as far as it has arrived. `extra` is Gemini's `extra_content`."""

    id: Any = None
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extra: Any = None

    @property
    def arguments(self) -> str:
        return "".join(self.pieces) if self.pieces else "{}"


class Calls:
    """The calls of one reply. An index may be missing or repeated, and so may an id."""

    def __init__(self) -> None:
        self.all: list[Call] = []
        self._at_index: dict[int | None, Call] = {}

    def add(self, delta: Json, *, whole: bool) -> None:
        """Take a piece of a call, or a whole one."""
        function = delta.get("function") or {}
        index, call_id, name = delta.get("index"), delta.get("id"), function.get("name") or ""
        arguments = function.get("arguments")
        piece = None if arguments is None else arguments_text(arguments)

        call = None if whole else self._current(index, call_id)
        if call is None or _names_another(call, call_id, name):
            call = self._start()
        elif piece and piece.startswith("{") and _is_closed(call):
            if call.arguments == "{}" and not name and call_id in (None, "", call.id):
                call.pieces.clear()  # Some servers open a call with `{}` in place of nothing.
            else:
                call = self._start(call.name)
        self._at_index[index] = call

        call.id = call.id or call_id
        if name != call.name:
            call.name += name
        if piece is not None:
            call.pieces.append(piece)
        call.extra = delta.get("extra_content") or call.extra

    def _current(self, index: int | None, call_id: Any) -> Call | None:
        call = self._at_index.get(index)
        if call and call_id and call_id != call.id:
            return next((other for other in reversed(self.all) if other.id == call_id), call)
        return call or (self.all[-1] if index is None and self.all else None)

    def _start(self, name: str = "") -> Call:
        self.all.append(Call(name=name))
        return self.all[-1]


def _names_another(call: Call, call_id: Any, name: str) -> bool:
    if not (name and call.name):
        return False
    if call_id and call.id and call_id != call.id:
        return True
    rest_of_the_name = call.id and not call_id and not any(call.pieces)
    return name != call.name and not rest_of_the_name


def _is_closed(call: Call) -> bool:
    last = next((piece for piece in reversed(call.pieces) if piece.strip()), "")
    if not last.rstrip().endswith("}"):
        return False
    try:
        json.loads(call.arguments)
    except ValueError:
        return False
    return True

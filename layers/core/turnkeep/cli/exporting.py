"""Many sessions as JSON text, in pieces, so that any number take bounded memory."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from turnkeep.cli.terminal import Progress, counted, json_array, note, write_json
from turnkeep.core.backend import Backend
from turnkeep.core.export import export_session
from turnkeep.core.sessions import Session
from turnkeep.rules.jsontext import to_json


def write_export(
    backend: Backend,
    sessions: Iterable[Session],
    path: Path | None,
    within: Mapping[str, Any] | None = None,
) -> None:
    """Write sessions as JSON Lines or, given `within`, as the last field of that object."""
    count = 0

    def documents(progress: Progress) -> Iterator[Iterator[str]]:
        nonlocal count
        for count, session in enumerate(sessions, 1):
            progress.show(counted(count, "session"))
            yield export_session(backend, session)

    with Progress() as progress:
        found = documents(progress)
        write_json(_as_lines(found) if within is None else _as_field(within, found), path)
    note(f"Exported {counted(count, 'session')}.")


def _as_lines(documents: Iterable[Iterator[str]]) -> Iterator[str]:
    for document in documents:
        yield from document
        yield "\n"


def _as_field(within: Mapping[str, Any], documents: Iterable[Iterator[str]]) -> Iterator[str]:
    yield to_json(within).removesuffix("}") + ',"sessions":'
    yield from json_array(documents)
    yield "}\n"

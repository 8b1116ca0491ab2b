"""The sessions in a file: JSON Lines, an array, or an export of a user or a tenant."""

import json
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO, Any, overload

from turnkeep.cli.langchain import from_langchain, is_langchain
from turnkeep.cli.scanning import Scanner, Unreadable
from turnkeep.errors import TurnkeepError
from turnkeep.rules import limits
from turnkeep.rules.jsontext import check_json, parse_json, to_json
from turnkeep.rules.messages import Message, check_message

# The names in LangChain's own tables.
_SYNONYMS = {"SessionId": "id", "session_id": "id", "History": "messages"}


class Spool(Sequence[Message]):
    """Messages that move to a temporary file once they are many, so that any number fit."""

    def __init__(self, file: IO[bytes] | None = None, offsets: "array[int] | None" = None) -> None:
        self._file = file or SpooledTemporaryFile(limits.MB)  # noqa: SIM115 - see `close`
        self._offsets = offsets or array("q")

    def append(self, message: Message) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        self._file.write(to_json(message).encode() + b"\n")

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> "Spool": ...
    def __getitem__(self, index: int | slice) -> "Message | Spool":
        if isinstance(index, slice):
            return Spool(self._file, self._offsets[index])
        self._file.seek(self._offsets[index])
        message: Message = json.loads(self._file.readline())
        return message


@dataclass
class Document:
    """One session as the file has it. `fault` is the first reason not to import it."""

    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    messages: Spool | None = None
    from_langchain: bool = False
    fault: Unreadable | None = None

    def take_message(self, scanner: Scanner) -> None:
        """Read the next value as a message."""
        line, message = scanner.line, scanner.value()
        if self.messages is None:
            self.messages = Spool()
        if self.fault:
            return
        where = f"messages[{len(self.messages)}]"
        try:
            # Redis and SQL histories hold each message as JSON text.
            if isinstance(message, str) and message.startswith("{"):
                message = parse_json(message, f"`{where}`")
            check_json(message, f"`{where}`")
            if is_langchain(message):
                message, self.from_langchain = from_langchain(message), True
            self.messages.append(check_message(message, where))
        except TurnkeepError as error:
            self.fault = Unreadable(line, error.message)


@dataclass
class ExportedAgents:
    """The agents of a tenant's export, by name, which come before its sessions."""

    line: int
    settings: dict[str, Any]


def read_sessions(scanner: Scanner) -> Iterator[Document | ExportedAgents]:
    """What a file holds, in order. Raises `Unreadable` where it stops being JSON."""
    for _ in _values(scanner):
        yield from _read_object(scanner)


def read_messages(scanner: Scanner, session_id: str) -> Iterator[Document]:
    """The one session of a file that holds only messages."""
    document = Document(1, {"id": session_id})
    for _ in _values(scanner):
        document.take_message(scanner)
    yield document


def _values(scanner: Scanner) -> Iterator[None]:
    while first := scanner.peek():
        yield from scanner.elements() if first == "[" else [None]


def _read_object(scanner: Scanner) -> Iterator[Document | ExportedAgents]:
    document, is_export = Document(scanner.line), False
    if scanner.peek() != "{":
        scanner.value()
        document.fault = Unreadable(document.line, 'A session is an object: {"id", "messages"}.')
        yield document
        return
    try:
        for written in scanner.names():
            name = _SYNONYMS.get(written, written)
            if name in document.fields or (name == "messages" and document.messages is not None):
                document.fault = Unreadable(scanner.line, f"`{name}` is given twice.")
            match name, scanner.peek():
                case "messages", "[":
                    document.messages = Spool()
                    for _ in scanner.elements():
                        document.take_message(scanner)
                case "sessions", "[":
                    is_export = True
                    if isinstance(agents := document.fields.get("agents"), dict):
                        yield ExportedAgents(document.line, agents)
                    for _ in scanner.elements():
                        yield from _read_object(scanner)
                case "usage", "[":
                    for _ in scanner.elements():
                        scanner.value()
                case _:
                    document.fields[name] = scanner.value()
    except Unreadable as error:
        # A line that was cut short shows only when the next one does not fit.
        if error.line == document.line or is_export:
            raise
        began = f"{error.message} It is in the session that starts on line {document.line:,}."
        raise Unreadable(error.line, began) from None
    if not is_export:
        yield document

"""All that happened in a run, for the checker to read afterwards.

Every text that a client, the model or a tool writes starts with a mark, such as `<17>`, that no
other has. So any copy of it, anywhere, can be traced to its author and its owner.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

_MARK = re.compile(r"<\d+>")


def marks_in(text):
    return _MARK.findall(text)


def mark_of(text):
    found = _MARK.search(text or "")
    return found and found[0]


def owner_of(address):
    return address.tenant, address.user


class Message(NamedTuple):
    id: str
    role: str
    text: str
    mark: str | None
    round: int
    turn: str
    # The marks of the calls that it makes or, for a result, of the call that it answers.
    calls: tuple


class Version(NamedTuple):
    """A session after a write. `birth` is `None` if it does not exist."""

    at: float
    by: "Request | None"
    birth: str | None = None
    messages: tuple = ()
    has_open_turn: bool = False
    # For a deletion: when the session was to expire.
    expiry: float | None = None


@dataclass(eq=False)
class Request:
    """One try at something, by a client or a worker. `answer` is what was acknowledged."""

    kind: str
    address: object
    details: dict
    began: float
    ended: float | None = None
    answer: object = None
    error: BaseException | None = None
    messages_read: set = field(default_factory=set)

    def __repr__(self):
        where = self.address.partition if self.address else ""
        details = {name: str(value)[:60] for name, value in self.details.items()}
        return f"{self.kind} {where} {details} begun at {self.began:.3f}"


class ModelCall(NamedTuple):
    at: float
    by: Request
    messages: list
    refusal: str | None
    # The mark of its reply.
    mark: str


class ToolRun(NamedTuple):
    at: float
    tool: str
    mark: str
    context: object


class Snapshot(NamedTuple):
    """All that the store holds. `strays` are the blobs of writes that never happened."""

    at: float
    items: list
    blobs: dict
    strays: set


class History:
    def __init__(self):
        self.requests, self.model_calls, self.tool_runs = [], [], []
        self.versions = defaultdict(lambda: [Version(0, None)])
        self.owners = {}
        # What the store holds once all work is done, and again once everyone is erased.
        self.at_rest = self.after_erasure = None

    def new_mark(self, owner):
        mark = f"<{len(self.owners)}>"
        self.owners[mark] = owner
        return mark

    def during(self, request, address=None):
        """The versions of a session that were current at some time while `request` ran."""
        versions = self.versions[address or request.address]
        first = max(n for n, version in enumerate(versions) if version.at <= request.began)
        ended = request.ended or float("inf")
        return [version for version in versions[first:] if version.at <= ended]

    def answered(self, *kinds):
        return [r for r in self.requests if r.kind in kinds and r.answer is not None]

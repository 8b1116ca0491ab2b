"""What `doctor` finds."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias


class Finding(NamedTuple):
    """Only `failed` makes the command fail."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


class Check(NamedTuple):
    """`fix` is the advice if `run` raises."""

    name: str
    run: Callable[[], Iterator[Finding]]
    fix: str


Findings: TypeAlias = Iterator[Finding]

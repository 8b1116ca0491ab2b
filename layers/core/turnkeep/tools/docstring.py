"""A function's docstring, parted into its description and the notes on its parameters."""

import inspect
import re
import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):[ \t]*\n((?:[ \t]+.*\n|\n)*)", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+) *(?:\(.*?\))?:(.*\n(?:[ \t]+.*\n)*)", re.MULTILINE)
_SPHINX = re.compile(r"^:param (?:[^:\n]* )?(\w+):(.*\n(?:[ \t]+.*\n)*)", re.MULTILINE)


def read_docstring(func: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """Read an `Args:` section or `:param name:` lines. The rest is the description."""
    text = (inspect.getdoc(func.func if isinstance(func, partial) else func) or "") + "\n"
    entries = _SPHINX.findall(text)
    for section in _SECTION.findall(text):
        entries += _ENTRY.findall(textwrap.dedent(section))
    description = _SPHINX.sub("", _SECTION.sub("", text)).strip()
    return description, {name: " ".join(note.split()) for name, note in entries}

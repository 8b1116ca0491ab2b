"""Conversations and tool calls for language models, kept in your own AWS account."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnkeep.tools import Tool, ToolContext, ToolError, tool

__all__ = ["Tool", "ToolContext", "ToolError", "tool"]

# Imported on first use, so that a tool's Lambda loads nothing of the rest.
_HOMES = {
    "Tool": "turnkeep.tools",
    "ToolContext": "turnkeep.tools",
    "ToolError": "turnkeep.tools",
    "tool": "turnkeep.tools",
}

if not TYPE_CHECKING:  # A type checker would accept any misspelt name if it saw this.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__():
        return sorted({*globals(), *_HOMES})

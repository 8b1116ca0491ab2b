"""A session's title and metadata, kept out of the head, which every turn pays to rewrite."""

from collections.abc import Iterable

from turnkeep.core.entries import Entry
from turnkeep.core.head import Head
from turnkeep.rules.messages import text_of
from turnkeep.stores.protocol import Key

_TITLE_LENGTH = 60


def about_key(head: Head) -> Key:
    return head.session_key("about")


def default_title(entries: Iterable[Entry]) -> str:
    """The start of the first thing that the user wrote."""
    texts = (text_of(entry.message).strip() for entry in entries if entry.role == "user")
    first = next(filter(None, texts), "")
    return " ".join(first[: 4 * _TITLE_LENGTH].split())[:_TITLE_LENGTH].rstrip()

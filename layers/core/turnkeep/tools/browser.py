"""`open_browser`: a tool that only the user's own machine can carry out."""

import re
from collections.abc import Callable
from typing import Any

from turnkeep.tools.protocol import ToolContext, ToolError, ToolSpec

_WEB_ADDRESS = re.compile(r'https?://[^\s/?#\\"]+(?:[/?#][^\s\\"]*)?', re.IGNORECASE)


class _OpenBrowser:
    spec = ToolSpec(
        name="open_browser",
        description="Open a web page in the user's browser. You will not see the page.",
        parameters={
            "type": "object",
            "properties": {"url": {"type": "string", "description": "An http or https address."}},
            "required": ["url"],
            "additionalProperties": False,
        },
        client=True,
    )

    def run(self, arguments: dict[str, Any], context: ToolContext) -> str:
        raise ToolError("`open_browser` is carried out by the client, not by the server.")


open_browser = _OpenBrowser()


def check_url(url: object) -> str:
    """Return `url` if it is a web address that is safe to print and to hand to a browser."""
    if isinstance(url, str) and url.isprintable() and _WEB_ADDRESS.fullmatch(url):
        return url
    raise ToolError("Only an http:// or https:// address, with no spaces, can be opened.")


def open_url(url: object, opener: Callable[[str], bool] | None = None) -> str:
    """Carry out a call of `open_browser` on this machine. Ask the user first."""
    import webbrowser

    if not (opener or webbrowser.open)(check_url(url)):
        raise ToolError("There is no browser on the user's machine. Give them the address.")
    return f"Opened {url}"

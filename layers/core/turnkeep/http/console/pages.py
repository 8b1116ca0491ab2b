"""Serving the console's page and its files."""

from functools import cache
from importlib import resources
from string import Template

from turnkeep.errors import NotFound
from turnkeep.http.request import Request
from turnkeep.http.response import Response
from turnkeep.http.routes import Routes
from turnkeep.rules.names import digest

routes = Routes()

_TYPES = {"css": "text/css; charset=utf-8", "js": "text/javascript; charset=utf-8"}

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser itself refuses to parse a string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)

_PAGE_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    # Looking up a link's host would tell its owner what a reply had put in the name.
    "X-DNS-Prefetch-Control": "off",
}


@routes("GET", "/console", needs="nothing")
def page(request: Request) -> Response:
    """The console's page. Its URLs are relative, so it works under any prefix."""
    if request.path.endswith("/"):
        return Response(status=308, headers={"Location": "../console"})
    html = Template(_files()["index.html"]).substitute(files=f"console/{_version()}")
    return Response(html, 200, "text/html; charset=utf-8", _PAGE_HEADERS)


@routes("GET", "/console/<version>/<name>", needs="nothing")
def file(request: Request, version: str, name: str) -> Response:
    """A script or a style sheet. Its URL changes with its content, so it is fetched once."""
    content_type = _TYPES.get(name.rpartition(".")[2])
    if version != _version() or name not in _files() or content_type is None:
        raise NotFound("The console has no such file. If it was just upgraded, reload its page.")
    forever = {"Cache-Control": "public, max-age=31536000, immutable"}
    return Response(_files()[name], 200, content_type, forever)


@cache
def _files() -> dict[str, str]:
    folder = resources.files("turnkeep.http.console") / "static"
    # A file manager may leave hidden files of its own in a checkout.
    own = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    return {entry.name: entry.read_text("utf-8") for entry in own}


@cache
def _version() -> str:
    return digest(*(text for _, text in sorted(_files().items())))[:12]

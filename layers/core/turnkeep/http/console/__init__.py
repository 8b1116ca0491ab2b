"""The web console: static files, which use the public API like any other client."""

from turnkeep.http.console.pages import routes

__all__ = ["routes"]

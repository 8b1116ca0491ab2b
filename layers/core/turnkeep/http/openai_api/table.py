"""The routes that this package's modules add to."""

from turnkeep.http.routes import Routes

routes = Routes()

"""The HTTP door: one set of routes, behind API Gateway's events or a WSGI server."""

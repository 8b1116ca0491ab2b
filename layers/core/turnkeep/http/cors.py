"""Which web pages may call the API: none, until their origins are listed."""

import re
from collections.abc import Collection

from turnkeep.http.request import Request

_HEADER_NAMES = re.compile(r"[\w, -]+", re.ASCII)


def cors_headers(request: Request, origins: Collection[str]) -> dict[str, str]:
    """The headers for an answer or a preflight. `*` allows every origin."""
    if not origins:
        return {}
    origin = "*" if "*" in origins else request.header("Origin")
    if origin is None or origin not in origins:
        return {"Vary": "Origin"}
    headers = {"Vary": "Origin", "Access-Control-Allow-Origin": origin}
    if request.method != "OPTIONS":
        exposed = "X-Request-Id, Retry-After, X-Should-Retry"
        return headers | {"Access-Control-Expose-Headers": exposed}
    # SDKs add headers of their own. With no cookies, a header gives a page no rights.
    asked = request.header("Access-Control-Request-Headers") or ""
    return headers | {
        "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE",
        "Access-Control-Allow-Headers": asked if _HEADER_NAMES.fullmatch(asked) else "",
        "Access-Control-Max-Age": "7200",
    }

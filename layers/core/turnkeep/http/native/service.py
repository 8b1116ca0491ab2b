"""What anyone may ask: whether the service is up, and what its routes are."""

from pathlib import Path

from turnkeep.http.request import Request
from turnkeep.http.response import JSON, Response
from turnkeep.http.routes import Routes

OPENAPI_FILE = Path(__file__).parent.parent / "openapi.json"

routes = Routes()


@routes("GET", "/health", needs="nothing", returns="Health")
def get_health(request: Request) -> dict[str, str]:
    """Check that the service answers.

    It calls neither the store nor the model.
    """
    return {"status": "ok"}


@routes("GET", "/openapi.json", needs="nothing", returns="Document")
def get_openapi(request: Request) -> Response:
    """Get this description."""
    return Response(OPENAPI_FILE.read_text(encoding="utf-8"), content_type=JSON)

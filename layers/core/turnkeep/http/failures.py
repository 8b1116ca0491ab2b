"""The one map from an exception to a response."""

from typing import Any

from turnkeep.errors import ModelError, NotFound, TurnkeepError
from turnkeep.http.logs import facts_of
from turnkeep.http.request import Request
from turnkeep.http.response import Response, json_response
from turnkeep.http.routes import Routes
from turnkeep.rules.jsontext import to_json


class MethodNotAllowed(TurnkeepError):
    """The path exists, with other methods."""

    code, status = "method_not_allowed", 405


def no_route(request: Request, routes: Routes) -> TurnkeepError:
    if methods := routes.methods_at(request.path):
        request.response_headers["Allow"] = allowed = ", ".join(methods)
        return MethodNotAllowed(f"This path takes {allowed}.")
    return NotFound("There is no such route, or an id in it is empty. See /openapi.json.")


def explain(request: Request, exception: Exception) -> TurnkeepError:
    """Note an exception for the request's log line, and return what its caller may know."""
    request.facts |= facts_of(exception)
    if not isinstance(exception, TurnkeepError):
        return TurnkeepError(f"turnkeep failed. The operator's logs have the request {request.id}.")
    # No model is called before the caller is known.
    if isinstance(exception, ModelError) and request.caller.by_token:
        return TurnkeepError.from_dict(redact_error(exception.to_dict()))
    return exception


def redact_error(error: dict[str, Any]) -> dict[str, Any]:
    """An error for a user token. A provider's message can quote the prompt or a tool's result."""
    if error["code"] != ModelError.code:
        return error
    return error | {"message": "The model provider refused the request or could not be reached."}


def error_response(request: Request, error: TurnkeepError) -> Response:
    # OpenAI's SDKs obey this, and would otherwise repeat every 409, 429 and 5xx.
    request.response_headers.setdefault("X-Should-Retry", to_json(error.retryable))
    if error.status == 401:
        request.response_headers["WWW-Authenticate"] = "Bearer"
    elif error.code == "rate_limited":
        request.response_headers["Retry-After"] = str(60 - int(request.backend.clock()) % 60)
    return json_response({"error": error.to_dict()}, error.status)

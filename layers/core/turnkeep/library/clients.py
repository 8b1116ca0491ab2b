"""The model behind whatever a caller passes as the client."""

from functools import lru_cache
from typing import Any, cast

from turnkeep.errors import ModelError
from turnkeep.models import Api, Listener, Model, ModelRequest, Reply, open_model
from turnkeep.models.chat import Chat
from turnkeep.models.dialect import Json, ReportedFailure

# A model learns its provider's quirks, so the sessions of one client share one.
_open_model = lru_cache(maxsize=16)(open_model)

# What is read of a completion. A mock answers to any name, so nothing else is asked of it.
_COMPLETION: Json = {
    "id": str,
    "model": str,
    "usage": {"prompt_tokens": int, "completion_tokens": int},
    "choices": [
        {
            "finish_reason": str,
            "message": {
                "content": str,
                "refusal": str,
                "tool_calls": [{"id": str, "function": {"name": str, "arguments": str}}],
            },
        }
    ],
}


def model_of(client: object, api: Api | None) -> Model:
    """`client` is an `OpenAI`, an object with `chat.completions.create`, or a `Model`."""
    from openai import AsyncOpenAI, OpenAI

    # `isinstance` would take `Mock(spec=OpenAI)` for the real thing.
    if issubclass(type(client), OpenAI):
        return _open_model(cast(OpenAI, client), api)
    if isinstance(client, AsyncOpenAI):
        raise TypeError("Pass an `OpenAI` client, and use `asyncio.to_thread(session.send, …)`.")
    if hasattr(getattr(client, "chat", None), "completions"):
        return _Lookalike(client)
    if callable(getattr(client, "complete", None)):
        return cast(Model, client)
    raise TypeError(f"The client must be an `OpenAI()`, not a `{type(client).__name__}`.")


class _Lookalike:
    """A test double or a wrapper with `chat.completions.create`. It is never asked to stream."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def complete(self, request: ModelRequest, listener: Listener | None = None) -> Reply:
        call = Chat(request, origin="")
        try:
            completion = self._client.chat.completions.create(**call.body(False, frozenset()))
        except Exception as error:
            raise ModelError(f"The client failed: {type(error).__name__}: {error}") from error
        try:
            deltas = list(call.read_whole(_pick(completion, _COMPLETION) or {}))
        except ReportedFailure:
            raise ModelError(
                "The client's `chat.completions.create` returned no `choices[0].message`.",
                retryable=False,
            ) from None
        if listener:
            for delta in deltas:
                listener.delta(*delta)
        return call.reply()


def _pick(value: Any, shape: Any) -> Any:
    """The parts of an object or a dict that `shape` names, as JSON."""
    if isinstance(shape, list):
        return [_pick(each, shape[0]) for each in value] if isinstance(value, list) else None
    if isinstance(shape, dict) and value is not None:
        parts = value if isinstance(value, dict) else {n: getattr(value, n, None) for n in shape}
        return {name: _pick(parts.get(name), inner) for name, inner in shape.items()}
    return value if value is None or isinstance(value, shape) else None

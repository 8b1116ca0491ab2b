"""A wrapped, patched or fake client, made to look like the SDK's transport.

Its calls then get the dialects, streaming and error handling that every other call gets.
"""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import httpx2
from openai import APIError, OpenAIError
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import BaseModel

from turnkeep.errors import ModelError
from turnkeep.models import Api
from turnkeep.models.dialect import Json

_KEYWORDS = {
    "chat": CompletionCreateParamsStreaming.__annotations__,
    "responses": ResponseCreateParamsStreaming.__annotations__,
}

# What is read of a hand-made completion. A mock answers to any name, so nothing else is asked.
_CALL = {"index": int, "id": str, "function": {"name": str, "arguments": str}}
_MESSAGE = {"content": str, "refusal": str, "tool_calls": [_CALL]}
_COMPLETION = {
    "id": str,
    "model": str,
    "usage": {"prompt_tokens": int, "completion_tokens": int},
    "choices": [{"finish_reason": str, "message": _MESSAGE, "delta": _MESSAGE}],
}


class Relay:
    """What a `RemoteModel` uses of an `OpenAI`. Time limits and retries are the client's own."""

    max_retries = 0
    timeout = None

    def __init__(self, client: object, api: Api, find_create: Callable[[], Any]) -> None:
        url, key = getattr(client, "base_url", None), getattr(client, "api_key", None)
        self.base_url = url if isinstance(url, httpx2.URL) else httpx2.URL()
        self.api_key = key if isinstance(key, str) else ""
        self._api, self._find_create = api, find_create

    def post(self, _path: str, *, body: Json, **_: object) -> httpx2.Response:
        """Call `create`, and give its result as the provider would have sent it."""
        create = self._find_create()
        try:
            result = create(**self._keywords(create, body))
        except OpenAIError:
            raise
        except Exception as error:
            raise ModelError(f"The client failed: {type(error).__name__}: {error}") from error
        request = httpx2.Request("POST", self.base_url, extensions={"timeout": {}})
        if whole := self._whole(result):
            return httpx2.Response(200, json=whole, request=request)
        if body.get("stream") and isinstance(result, Iterable):
            return httpx2.Response(200, stream=_Events(result), request=request)
        wanted = "choices[0].message" if self._api == "chat" else "output"
        raise ModelError(
            f"The client's `create` returned a `{type(result).__name__}` with no `{wanted}`.",
            retryable=False,
        )

    def _keywords(self, create: Callable[..., Any], body: Json) -> Json:
        known = {name: value for name, value in body.items() if name in _KEYWORDS[self._api]}
        extra = {name: value for name, value in body.items() if name not in known}
        if inspect.isfunction(create) or inspect.ismethod(create):
            takes = inspect.signature(create).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in takes.values()):
                for name in {"stream", "stream_options"} - takes.keys():
                    known.pop(name, None)
        return known | {"extra_body": extra} if extra else known

    def _whole(self, result: Any) -> Json | None:
        """The JSON of a result that is not a stream."""
        plain: Json = _pick(result, _COMPLETION) or {}
        if plain.get("choices") or "output" in plain:
            return plain
        if self._api == "responses":
            text = getattr(result, "output_text", None)
            message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
            return {"status": "completed", "output": [message]} if isinstance(text, str) else None
        with suppress(AttributeError, LookupError, TypeError):  # A mock's `choices` is no list.
            if isinstance(text := result.choices[0].message.content, str):
                return plain | {"choices": [{"message": {"content": text}}]}
        return None


class _Events(httpx2.SyncByteStream):
    """The chunks of a stream as server-sent events."""

    def __init__(self, chunks: Iterable[Any]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._chunks:
                yield _event(_pick(chunk, _COMPLETION))
        except APIError as error:
            yield _event({"type": "error", "error": error.body or error.message})

    def close(self) -> None:
        if close := getattr(self._chunks, "close", None):
            close()


def _event(data: object) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def _pick(value: Any, shape: Any) -> Any:
    """JSON: all of a dict or of the SDK's object, and what `shape` names of any other object."""
    if isinstance(value, BaseModel):
        dumped = value.model_dump(by_alias=True, exclude_none=True, warnings=False)
        if isinstance(dumped, dict):  # Not so for a mock with a `spec`.
            return dumped
    if isinstance(shape, list):
        return [_pick(each, shape[0]) for each in value] if isinstance(value, list) else None
    if not isinstance(shape, dict) or value is None:
        return value if value is None or isinstance(value, shape) else None
    if isinstance(value, dict):
        return {n: _pick(v, shape[n]) if n in shape else v for n, v in value.items()}
    return {name: _pick(getattr(value, name, None), inner) for name, inner in shape.items()}

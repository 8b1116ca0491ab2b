"""The Chat Completions dialect, which nearly every provider speaks a little differently."""

from collections.abc import Iterator, Mapping, Set
from typing import Any, ClassVar

from turnkeep.models.chat_calls import Calls
from turnkeep.models.chat_history import alternating, with_short_ids
from turnkeep.models.chat_options import chat_settings
from turnkeep.models.dialect import (
    Delta,
    Json,
    ReportedFailure,
    Text,
    assistant_message,
    mend,
    native_of,
    read_usage,
    to_native,
)
from turnkeep.models.protocol import ModelRequest, Reply

# What DeepSeek, Gemini and OpenRouter add to a message and need to see again.
_SENT_BACK = ("reasoning_content", "extra_content", "reasoning_details")

_CUT_OFF = {
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation"), "content_filter"),
}
_FAILED = ("error", "abort", "network_error", "insufficient_system_resource")

# A word in a refusal, and the quirk that it betrays.
_QUIRKS = {
    "stream_options": "no stream_options",
    "include_usage": "no stream_options",
    "max_completion_tokens": "max_completion_tokens",
    "reasoning_content": "reasoning_content on every message",
    "thought_signature": "a signature on every call",
    **dict.fromkeys(("tool call id was", "].id'"), "short ids"),
    **dict.fromkeys(("unexpected role", "must alternate"), "alternating roles"),
}
# Gemini's word for a call that it did not make itself.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Chat:
    """One call to `/chat/completions`."""

    path: ClassVar[str] = "/chat/completions"

    def __init__(self, request: ModelRequest, origin: str) -> None:
        self.finished = False
        self._request, self._origin = request, origin
        self._text, self._reasoning = Text(), Text()
        self._refusal = ""
        self._calls = Calls()
        self._native: Json = {}
        self._head: Json = {}
        self._usage: Json | None = None
        self._finish_reason = ""

    def body(self, stream: bool, quirks: Set[str]) -> Json:
        limit_name = "max_completion_tokens" if "max_completion_tokens" in quirks else "max_tokens"
        body = chat_settings(self._request, limit_name)
        body["model"] = self._request.model
        messages = self._request.messages
        if "short ids" in quirks:
            messages = with_short_ids(messages)
        if "alternating roles" in quirks:
            messages = alternating(messages)
        body["messages"] = [self._outgoing(message, quirks) for message in messages]
        if stream:
            body["stream"] = True
            if "no stream_options" not in quirks:
                body["stream_options"] = {"include_usage": True}
        return body

    def quirk(self, refusal: str) -> str | None:
        return next((quirk for word, quirk in _QUIRKS.items() if word in refusal), None)

    def read_whole(self, body: Json) -> Iterator[Delta]:
        yield from self._read(body, "message")
        has_message = body.get("choices") and isinstance(body["choices"][0].get("message"), dict)
        if not (has_message or self._finish_reason in _CUT_OFF):
            raise ReportedFailure("the reply has no choices")
        self.finished = True

    def read_event(self, event: Json) -> Iterator[Delta]:
        return self._read(event, "delta")

    def reply(self) -> Reply:
        calls = self._calls.all
        if calls and self._finish_reason in _CUT_OFF:
            calls[-1].pieces.append("")  # Arguments that never came must not read as `{}`.
        native = dict(self._native)
        if "reasoning_content" in native:
            native["reasoning_content"] = str(self._reasoning)
        if any(call.extra for call in calls):
            native["calls"] = [call.extra for call in calls]
        return Reply(
            assistant_message(
                str(self._text), self._refusal, ((c.id, c.name, c.arguments) for c in calls)
            ),
            id=mend(str(self._head.get("id") or "")) or None,
            model=mend(self._head.get("model") or self._request.model),
            finish_reason=_CUT_OFF.get(self._finish_reason, "tool_calls" if calls else "stop"),
            usage=read_usage(self._usage, "prompt_tokens", "completion_tokens"),
            native=to_native(self._origin, native),
        )

    def _outgoing(self, message: Mapping[str, Any], quirks: Set[str]) -> Json:
        sent = dict(message)
        sent.pop("native", None)
        if sent["role"] == "developer":
            sent["role"] = "system"  # Most providers refuse the newer name; OpenAI takes either.
        if sent["role"] != "assistant":
            return sent
        if "reasoning_content on every message" in quirks:
            sent["reasoning_content"] = ""
        native = native_of(message, self._origin)
        sent |= {name: native[name] for name in _SENT_BACK if name in native}
        unsigned = [_UNSIGNED] if "a signature on every call" in quirks else []
        if sent.get("tool_calls") and (extras := native.get("calls") or unsigned):
            calls = sent["tool_calls"] = list(sent["tool_calls"])
            for position, extra in enumerate(extras[: len(calls)]):
                if extra:
                    calls[position] = {**calls[position], "extra_content": extra}
        return sent

    def _read(self, chunk: Json, field: str) -> Iterator[Delta]:
        if chunk.get("error") or chunk.get("object") == "error":
            raise ReportedFailure(chunk)
        if not self._head.get("id"):  # Azure opens with a chunk whose id and model are empty.
            self._head = chunk
        self._usage = chunk.get("usage") or self._usage
        if not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        part = choice.get(field) or {}
        content = part.get("content")
        if len(part) > 1 or content is None:
            yield from self._read_beyond_text(part, whole=field == "message")
        if isinstance(content, list):
            yield from self._read_parts(content)
        elif content:
            yield "text", self._text.add(content)
        if reason := choice.get("finish_reason"):
            self._finish_reason = reason.lower().partition(":")[0]  # Gemini adds the cause.
            if choice.get("error") or self._finish_reason in _FAILED:
                raise ReportedFailure(choice.get("error") or f"the reply ended with `{reason}`")
            self.finished = True

    def _read_beyond_text(self, part: Json, *, whole: bool) -> Iterator[Delta]:
        if part.get("reasoning_content") is not None:
            self._native["reasoning_content"] = ""
        if part.get("extra_content"):
            self._native["extra_content"] = part["extra_content"]
        for detail in part.get("reasoning_details") or ():
            _merge_detail(self._native.setdefault("reasoning_details", []), detail)
        reasoning = part.get("reasoning_content") or part.get("reasoning")
        if reasoning and isinstance(reasoning, str):
            yield "reasoning", self._reasoning.add(reasoning)
        self._refusal += part.get("refusal") or ""
        for call in part.get("tool_calls") or ():
            self._calls.add(call, whole=whole)

    def _read_parts(self, parts: list[Any]) -> Iterator[Delta]:
        for part in parts:
            match part:
                case {"type": "text", "text": str(text)} | str(text) if text:
                    yield "text", self._text.add(text)
                case {"type": "refusal", "refusal": str(refusal)}:
                    self._refusal += refusal
                case {"type": "thinking", "thinking": [*thoughts]}:
                    if text := "".join(thought.get("text", "") for thought in thoughts):
                        yield "reasoning", self._reasoning.add(text)


def _merge_detail(details: list[Json], piece: Json) -> None:
    """OpenRouter streams one signed block of reasoning as many pieces with one index."""
    field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
    last = details[-1] if details else {}
    if field and all(last.get(name) == piece.get(name) for name in ("type", "index")):
        text = (last.get(field) or "") + (piece.get(field) or "")
        last |= {name: value for name, value in piece.items() if value} | {field: text}
    else:
        details.append(piece)

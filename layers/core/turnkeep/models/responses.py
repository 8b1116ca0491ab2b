"""The Responses dialect, used statelessly: the provider stores nothing."""

from collections.abc import Iterator, Mapping, Set
from typing import Any, ClassVar

from turnkeep.models.dialect import (
    Delta,
    Json,
    ReportedFailure,
    Text,
    arguments_text,
    assistant_message,
    mend,
    options_of,
    read_usage,
    to_native,
    with_tools,
)
from turnkeep.models.protocol import ModelRequest, Reply
from turnkeep.models.responses_input import BETWEEN_MESSAGES, input_items

_ENCRYPTED = "reasoning.encrypted_content"
_REASONING_DELTAS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class Responses:
    """One call to `/responses`."""

    path: ClassVar[str] = "/responses"

    def __init__(self, request: ModelRequest, origin: str) -> None:
        self.finished = False
        self._request, self._origin = request, origin
        self._text, self._reasoning = Text(), Text()
        self._writing: int | None = None
        self._streamed: list[Json] = []
        self._response: Json = {}

    def body(self, stream: bool, quirks: Set[str]) -> Json:
        request = self._request
        body = dict(request.params)
        for name, value in options_of(request).items():
            merges = name in ("text", "reasoning") and isinstance(body.get(name), dict)
            body[name] = body[name] | value if merges else value
        origin = None if "once: stale reasoning" in quirks else self._origin
        body |= {"model": request.model, "input": input_items(request.messages, origin)}
        body["store"] = False
        if "no encrypted reasoning" not in quirks:
            body["include"] = list(dict.fromkeys([*(body.get("include") or ()), _ENCRYPTED]))
        if stream:
            body["stream"] = True
        return with_tools(body, [_tool(tool["function"]) for tool in request.tools])

    def quirk(self, refusal: str) -> str | None:
        # Reasoning is sealed for one account and model, and either can change within a session.
        if any(sign in refusal for sign in ("invalid_encrypted", "type 'reasoning'", "'rs_")):
            return "once: stale reasoning"
        if "encrypted" in refusal or "include" in refusal:
            return "no encrypted reasoning"
        return None

    def read_whole(self, body: Json) -> Iterator[Delta]:
        if body.get("error") or body.get("status") not in ("completed", "incomplete", None):
            raise ReportedFailure(body.get("error") or f"the response is {body['status']}")
        self._response = body | {"output": body["output"] or self._streamed}
        self.finished = True
        if not self._text.pieces:
            texts = [_parts(item, "text") for item in self._items("message")]
            yield "text", BETWEEN_MESSAGES.join(filter(None, texts))

    def read_event(self, event: Json) -> Iterator[Delta]:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            if piece := event["delta"]:
                if event.get("output_index") != self._writing and self._text.pieces:
                    piece = BETWEEN_MESSAGES + piece
                self._writing = event.get("output_index")
                yield "text", self._text.add(piece)
        elif kind in _REASONING_DELTAS:
            if event["delta"]:
                yield "reasoning", self._reasoning.add(event["delta"])
        elif kind == "response.output_item.done":
            self._streamed.append(event["item"])
        elif kind in _ENDS:
            status = kind.removeprefix("response.")
            yield from self.read_whole({"output": None, **event["response"], "status": status})
        elif kind == "error" or event.get("error"):
            raise ReportedFailure(event)

    def reply(self) -> Reply:
        response, messages = self._response, self._items("message")
        text = BETWEEN_MESSAGES.join(filter(None, (_parts(item, "text") for item in messages)))
        calls = [
            (item.get("call_id"), item.get("name"), arguments_text(item.get("arguments")))
            for item in self._items("function_call")
        ]
        finish_reason = "tool_calls" if calls else "stop"
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            finish_reason = "content_filter" if reason == "content_filter" else "length"
        refusal = "".join(_parts(item, "refusal") for item in messages)
        outline = _outline(response["output"])
        return Reply(
            assistant_message(text or str(self._text), refusal, calls),
            id=mend(str(response.get("id") or "")) or None,
            model=mend(response.get("model") or self._request.model),
            finish_reason=finish_reason,
            usage=read_usage(response.get("usage"), "input_tokens", "output_tokens"),
            native=to_native(self._origin, {"items": outline} if outline else {}),
        )

    def _items(self, kind: str) -> list[Json]:
        return [item for item in self._response["output"] if item["type"] == kind]


def _tool(function: Mapping[str, Any]) -> Json:
    # Unlike Chat Completions, this API is strict unless told otherwise.
    return {
        "type": "function",
        **function,
        "parameters": function.get("parameters") or {"type": "object", "properties": {}},
        "strict": bool(function.get("strict")),
    }


def _parts(item: Json, field: str) -> str:
    return mend("".join(part.get(field) or "" for part in item.get("content") or ()))


def _outline(output: list[Json]) -> list[Json]:
    """The output without its text and calls; empty if the message alone can rebuild it."""
    outline: list[Json] = []
    reasoned = False
    for item in output:
        kind = item["type"]
        # A reasoning item is refused unless what followed it comes back under the same id.
        slot = {"type": kind, "id": item["id"]} if reasoned and item.get("id") else {"type": kind}
        if kind == "reasoning" and (item.get("encrypted_content") or item.get("content")):
            reasoned = True
            kept = {k: item[k] for k in ("id", "encrypted_content", "content") if item.get(k)}
            outline.append({"type": kind, "summary": item.get("summary") or [], **kept})
        elif kind == "function_call":
            outline.append(slot)
        elif kind == "message" and (length := len(_parts(item, "text"))):
            phase = {"phase": item["phase"]} if item.get("phase") else {}
            outline.append({**slot, "length": length, **phase})
    while outline and outline[-1]["type"] == "reasoning":
        outline.pop()
    needed = any(slot["type"] == "reasoning" or "phase" in slot for slot in outline)
    return outline if needed else []

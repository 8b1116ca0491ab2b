"""Stored messages, as items. One message can be several: its reasoning, its text and its calls."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from turnkeep.core.entries import Entry
from turnkeep.core.state import TurnState, open_calls
from turnkeep.http.openai_api import names
from turnkeep.rules.messages import Message, text_of

Item: TypeAlias = dict[str, Any]

_PHASES = ("commentary", "final_answer")


def history_items(message: Message, native: Mapping[str, Any] | None = None) -> list[Item]:
    """The items of a Message of the HTTP API."""
    calls = [_call_item(message, call) for call in message.get("tool_calls") or ()]
    if message["role"] == "tool":
        output = {"call_id": message.get("tool_call_id"), "output": text_of(message)}
        head = {"type": "function_call_output", "id": names.item_id("fco", message["id"])}
        return [head | output | {"status": "completed"} | _redaction(message)]
    if message["role"] != "assistant":
        head = {"type": "message", "id": message["id"], "role": message["role"]}
        return [head | {"status": "completed", "content": _input_parts(message)}]
    return [*_said(message, native), *calls]


def output_items(state: TurnState, *, with_reasoning: bool) -> list[Item]:
    """What the model wrote in a turn, and the calls that are the client's to answer.

    A call that ran here is left out, since a client runs every function call that it is shown.
    """
    items: list[Item] = []
    steps = [entry for entry in state.entries if entry.role == "assistant" and entry.step]
    for entry in steps:
        if with_reasoning and (thought := "\n\n".join(filter(None, _thoughts(entry)))):
            items.append(reasoning_item(names.item_id("rs", entry.id), thought))
        items += _said(entry.message | {"id": entry.id}, entry.native)
    record = state.record
    for call in open_calls(state.entries):
        if record.status == "completed" or record.pending.get(call.id) == "client":
            made = steps[-1].message["tool_calls"][call.index - 1]
            items.append(_call_item({"id": steps[-1].id}, made))
    return items


def message_item(item_id: str, content: list[Item], status: str = "completed") -> Item:
    return {"type": "message", "id": item_id, "role": "assistant"} | {
        "status": status,
        "content": content,
    }


def text_part(text: str) -> Item:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def reasoning_item(item_id: str, text: str) -> Item:
    return {"type": "reasoning", "id": item_id, "summary": [{"type": "summary_text", "text": text}]}


def _said(message: Message, native: Mapping[str, Any] | None) -> list[Item]:
    text, refusal = text_of(message), message.get("refusal")
    if not (text or refusal) and message.get("tool_calls"):
        return []
    content = [text_part(text)] if text or not refusal else []
    content += [{"type": "refusal", "refusal": refusal}] if refusal else []
    item = message_item(message["id"], content)
    sources = (message, *(native or {}).get("items", ()))
    phases = [source["phase"] for source in sources if source.get("phase") in _PHASES]
    return [item | {"phase": phases[-1]} if phases else item]


def _call_item(message: Message, call: Mapping[str, Any]) -> Item:
    return {
        "type": "function_call",
        "id": names.call_item_id(message["id"], call),
        "call_id": call.get("id") or "",
        "name": call["function"]["name"],
        "arguments": call["function"].get("arguments", ""),
        "status": "completed",
        **_redaction(call),
    }


def _redaction(shown: Mapping[str, Any]) -> Item:
    return {"redacted": True} if shown.get("redacted") else {}


def _input_parts(message: Message) -> list[Item]:
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [_input_part(part) for part in parts]


def _input_part(part: Mapping[str, Any]) -> Item:
    kind, value = part["type"], part[part["type"]]
    if kind == "image_url":
        detail = value.get("detail") or "auto"
        return {"type": "input_image", "image_url": value["url"], "detail": detail}
    if kind == "file":
        return {"type": "input_file", **value}
    if kind == "input_audio":
        # An item cannot hold audio, but it can hold a file.
        data = f"data:audio/{value['format']};base64,{value['data']}"
        return {"type": "input_file", "file_data": data, "filename": f"audio.{value['format']}"}
    return {"type": "input_text", "text": value}


def _thoughts(entry: Entry) -> Iterator[str | None]:
    """The readable part of a step's reasoning, wherever its provider put it."""
    native = entry.native or {}
    yield native.get("reasoning_content")
    for detail in native.get("reasoning_details", ()):
        yield detail.get("text") or detail.get("summary")
    for slot in native.get("items", ()):
        yield from (part.get("text") for part in slot.get("summary") or slot.get("content") or ())

"""Token counts without a tokenizer: estimates that err high, corrected by reported usage."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from turnkeep.rules.messages import has_media, text_of

UNLEARNED = 1000


def count_text(text: str) -> int:
    """About how many tokens `text` takes."""
    return -(-len(text.encode("utf-8", "surrogatepass")) // 3)


def count_message(message: Mapping[str, Any]) -> int:
    """The tokens of a message in Chat Completions form."""
    calls = message.get("tool_calls")
    tokens = 4 + count_text(text_of(message)) + (count_text(json.dumps(calls)) if calls else 0)
    return tokens + 1445 * has_media(message)


def count_tools(tools: Iterable[Mapping[str, Any]]) -> int:
    """The tokens of tool schemas in Chat Completions form."""
    return sum(count_text(json.dumps(tool, ensure_ascii=False)) for tool in tools)


def cut_text(text: str, tokens: int) -> str:
    """`text` within `tokens`: its start, a notice of what was cut, and a little of its end."""
    kept, cut = len(text), text
    while count_text(cut) > max(tokens, 0):
        if not kept:
            return ""
        kept = kept * 3 // 4
        end = kept // 8
        cut = (
            f"{text[: kept - end]}\n[{len(text) - kept} characters cut]\n{text[len(text) - end :]}"
        )
    return cut


def scaled(estimate: int, ratio: int) -> int:
    """An estimate corrected by a learned ratio, which is in thousandths."""
    return -(-estimate * ratio // 1000)


def learn(ratio: int, estimated: int, reported: int) -> int:
    """The ratio after a request that was `estimated` (unscaled) and `reported` by the provider."""
    if estimated < 100 or not estimated / 2 <= reported <= estimated * 4:
        return ratio
    return -(-reported * 1040 // estimated)

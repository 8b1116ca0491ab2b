"""What a provider would count. bpe-openai ships OpenAI's vocabularies, so nothing is fetched."""

from collections.abc import Callable
from functools import cache

import bpe_openai

from benchmarks.workload import Message

Counter = Callable[[str], int]


def tokenizer(name: str) -> Counter:
    encoding = bpe_openai.get_encoding(name)
    return cache(lambda text: len(encoding.encode(text, disallowed_special=())))


def true_count(message: Message, count: Counter) -> int:
    """By OpenAI's published framing. That of a call is not published, and is taken as 3."""
    tokens = 3 + count(message["role"]) + count(message["content"] or "")
    if "name" in message:
        tokens += 1 + count(message["name"])
    for call in message.get("tool_calls") or ():
        tokens += 3 + count(call["function"]["name"]) + count(call["function"]["arguments"])
    return tokens

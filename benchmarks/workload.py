"""The conversations that are measured."""

import json
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.report import Missing

Message = dict[str, Any]

QUESTION, REPLY, PROMPT = 200, 600, 6000  # characters
WINDOW = 10  # rounds
MODEL = "bench-model"

# Real English, and not one text repeated, so that a peer that compresses gains what it would.
_WORDS = [word for word in " ".join(topics.values()).split() if word.strip(".,").isalpha()]
_random = random.Random(0)


def prose(characters: int) -> str:
    """A new piece of text. Runs give the same ones."""
    count = characters // 2
    start = _random.randrange(len(_WORDS) - count)
    return " ".join(_WORDS[start : start + count])[: characters - 1] + "."


SYSTEM = prose(PROMPT)


def history(rounds: int) -> list[Message]:
    sizes = {"user": QUESTION, "assistant": REPLY}
    return [{"role": r, "content": prose(n)} for _ in range(rounds) for r, n in sizes.items()]


def airline(data: Path) -> list[list[Message]]:
    """The recorded conversations of an airline's agent."""
    path = data / "airline-conversations.jsonl"
    if not path.is_file():
        raise Missing(f"{path.name} is not in {data}. Name its folder with --data.")
    return [json.loads(line)["messages"] for line in path.read_bytes().splitlines()]

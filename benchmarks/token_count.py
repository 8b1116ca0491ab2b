"""The token estimate against real tokenizers, on texts that its prices were not fitted to.

    uv run --with bpe-openai python -m benchmarks.token_count [--root ROOT] [TEXT_FILE ...]

bpe-openai ships OpenAI's vocabularies. ROOT holds the Debian packages that `token_texts.py`
lists. A text becomes conversations of several messages, each of which ends one request. The table
gives estimate over true count, lowest to highest, before any usage is reported and after the
previous request's. Exits with 1 if, for o200k_base, a request is counted more than 5% under, or
one of English, Chinese, code or the airline conversations more than 15% over after learning.
"""

import argparse
import timeit
from collections.abc import Callable
from functools import cache, partial
from itertools import permutations
from pathlib import Path

import bpe_openai

from benchmarks import token_texts
from turnkeep.rules.messages import Message
from turnkeep.rules.tokens import UNLEARNED, count_message, count_text, learn, scaled

LOWEST, HIGHEST = 0.95, 1.15
MESSAGE_CHARACTERS, MESSAGES, CONVERSATIONS = 1500, 6, 20

Conversation = list[Message]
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


def conversations_of(text: str) -> list[Conversation]:
    split = partial(token_texts.pieces, size=MESSAGE_CHARACTERS, most=MESSAGES)
    return [
        [{"role": "user", "content": content} for content in split(piece)]
        for piece in token_texts.pieces(text, MESSAGE_CHARACTERS * MESSAGES + 1, CONVERSATIONS)
    ]


def measure(conversations: list[Conversation], count: Counter) -> tuple[list[float], list[float]]:
    """Estimate over true count for every request, before learning and after."""
    before, after = [], []
    for conversation in conversations:
        ratio, estimate, true = UNLEARNED, 0, 3
        for index, message in enumerate(conversation):
            estimate += count_message(message)
            true += true_count(message, count)
            before.append(estimate / true)
            if index:
                after.append(scaled(estimate, ratio) / true)
            ratio = learn(ratio, estimate, true)
    return before, after


def span(ratios: list[float]) -> str:
    return f"{min(ratios):.2f} to {max(ratios):.2f}" if ratios else "none"


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--root", type=Path, default=Path("/"))
    parser.add_argument("files", type=Path, nargs="*", help="texts to check instead")
    options = parser.parse_args()
    given = {str(path): path.read_text("utf-8") for path in options.files}
    texts = given or token_texts.to_check(options.root)
    close = {name: conversations_of(text) for name, text in texts.items()}
    safe = {}
    if not given:
        safe["A change of kind"] = [
            first[0][:2] + second[0][:2] for first, second in permutations(close.values(), 2)
        ]
        close["Airline"] = token_texts.airline()[token_texts.CONVERSATIONS_FITTED :]
        for name, text in token_texts.to_check_for_safety(options.root).items():
            safe[name] = conversations_of(text)

    o200k, cl100k = tokenizer("o200k_base"), tokenizer("cl100k_base")
    print("| Text | Requests | o200k_base | learned | cl100k_base | learned | Target |")
    print("|---" * 7 + "|")
    missed = False
    for name, conversations in (close | safe).items():
        before, after = measure(conversations, o200k)
        met = min(before + after) >= LOWEST and (name in safe or max(after, default=1) <= HIGHEST)
        missed |= not met
        spans = map(span, (before, after, *measure(conversations, cl100k)))
        cells = (name, str(len(before)), *spans, "met" if met else "MISSED")
        print("|", " | ".join(cells), "|")

    sample = next(iter(texts.values()))[:6000]
    for text, runs in ((sample, 200), (sample * 700, 3)):
        seconds = min(timeit.repeat(partial(count_text, text), number=1, repeat=runs))
        print(f"\nCounting {len(text):,} characters takes {seconds * 1000:.2f} ms.")
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())

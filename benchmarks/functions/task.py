"""What the floor and each peer are told, and how they read a request and answer it."""

import json
import os
from collections.abc import Callable
from typing import Any

STORE = os.environ["BENCH_STORE"]  # the table or the bucket
MODEL = os.environ["BENCH_MODEL"]
SYSTEM = os.environ["BENCH_SYSTEM"]
MESSAGES_SHOWN = 2 * int(os.environ["BENCH_WINDOW"])
TUNING = os.environ["BENCH_TUNING"].split()


def as_handler(send: Callable[[str, str], str]) -> Callable[[dict, Any], dict]:
    """The least that a gateway needs: no routing, no validation and no authentication."""

    def handler(event: dict, context: Any) -> dict:
        reply = send(event["pathParameters"]["id"], json.loads(event["body"])["content"])
        return {"statusCode": 200, "body": json.dumps({"reply": reply})}

    return handler

"""turnkeep as a library on DynamoDB, used as the peers are."""

import os

from openai import OpenAI

from turnkeep import ChatSession
from turnkeep.stores import DynamoStore

client = OpenAI()
store = DynamoStore(os.environ["TURNKEEP_TABLE"], os.environ["TURNKEEP_BUCKET"])


def stream(session: str, text: str) -> int:
    model = os.environ["TURNKEEP_MODEL"]
    chat = ChatSession.load(session, client, store=store, tenant_id="acme", model=model)
    return sum(1 for _ in chat.stream_text(text))

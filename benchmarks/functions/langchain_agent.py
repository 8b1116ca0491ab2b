"""LangChain's `create_agent` on LangGraph's `DynamoDBSaver`.

Tunings: `exit` saves one checkpoint a turn, `pruned` removes old messages from the state, and
`gzip` compresses checkpoints. Those over 350 KB go to S3, without which long sessions fail.
"""

import uuid

from langchain.agents import create_agent
from langchain.agents.middleware import after_model, wrap_model_call
from langchain_core.messages import RemoveMessage
from langchain_openai import ChatOpenAI
from langgraph_checkpoint_aws import DynamoDBSaver
from task import MESSAGES_SHOWN, MODEL, STORE, SYSTEM, TUNING, as_handler


@wrap_model_call
def show_window(request, call):
    return call(request.override(messages=request.messages[-MESSAGES_SHOWN - 1 :]))


@after_model
def keep_window(state, runtime):
    return {"messages": [RemoveMessage(id=old.id) for old in state["messages"][:-MESSAGES_SHOWN]]}


saver = DynamoDBSaver(
    STORE,
    enable_checkpoint_compression="gzip" in TUNING,
    s3_offload_config=None if "pruned" in TUNING else {"bucket_name": STORE},
)
agent = create_agent(
    ChatOpenAI(model=MODEL),
    system_prompt=SYSTEM,
    middleware=[keep_window if "pruned" in TUNING else show_window],
    checkpointer=saver,
)


def run(session: str, messages: list) -> list:
    thread = {"configurable": {"thread_id": session}}
    durability = "exit" if "exit" in TUNING else None
    return agent.invoke({"messages": messages}, thread, durability=durability)["messages"]


@as_handler
def handler(session: str, text: str) -> str:
    return run(session, [("user", text)])[-1].text


def stream(session: str, text: str) -> int:
    thread = {"configurable": {"thread_id": session}}
    chunks = agent.stream({"messages": [("user", text)]}, thread, stream_mode="messages")
    return sum(bool(chunk.content) for chunk, _ in chunks)


def seed(session: str, messages: list[dict]) -> None:
    """Each message is a copy of one from a real turn, so that it has the usual metadata."""
    samples = run(f"{session}-sample", [("user", "Hello")])
    copies = [
        samples[position % 2].model_copy(update={"content": m["content"], "id": str(uuid.uuid4())})
        for position, m in enumerate(messages)
    ]
    run(session, copies[:-1])

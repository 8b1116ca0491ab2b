"""Who is measured, and how each is given storage, sessions and instances."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from benchmarks import workload
from benchmarks.report import ROOT
from benchmarks.rig import builds
from benchmarks.rig.function import Event, Function, Handler
from benchmarks.rig.services import Services
from benchmarks.rig.stack import Stack, send_event

Kind = Literal["turnkeep", "floor", "default", "tuned"]


@dataclass(frozen=True)
class Program:
    """A file in `benchmarks/functions`, its requirements, and its table's keys if it has one."""

    file: str
    packages: str
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Kind
    program: Program | None = None
    # A peer's tunings, or which of turnkeep's functions.
    variant: str = ""
    keeps_transcript: bool = True

    @property
    def is_peer(self) -> bool:
        return self.kind in ("default", "tuned")

    @property
    def is_on_dynamodb(self) -> bool:
        return self.program is None or bool(self.program.keys)


_HISTORY = Program("langchain_history.py", "langchain", ("SessionId",))
_AGENT = Program("langchain_agent.py", "langgraph", ("PK", "SK"))
_STRANDS = Program("strands_agent.py", "strands", ())

API = Contender("turnkeep, api function", "turnkeep", variant="api")
STREAM = Contender("turnkeep, stream function", "turnkeep", variant="stream")
FLOOR = Contender("The floor, by hand", "floor", Program("floor.py", "floor", ("PK", "SK")))
PEERS = (
    Contender("LangChain history", "default", _HISTORY),
    Contender("LangChain history, pruned", "tuned", _HISTORY, "pruned", False),
    Contender("LangChain agent", "default", _AGENT),
    Contender("LangChain agent, exit", "tuned", _AGENT, "exit"),
    Contender("LangChain agent, exit, gzip", "tuned", _AGENT, "exit gzip"),
    Contender("LangChain agent, exit, pruned", "tuned", _AGENT, "exit pruned", False),
    Contender("LangChain agent, exit, pruned, gzip", "tuned", _AGENT, "exit pruned gzip", False),
    Contender("Strands S3", "default", _STRANDS),
    Contender("Strands S3, reused", "tuned", _STRANDS, "reused"),
    Contender("Strands snapshot", "default", _STRANDS, "snapshot", False),
    Contender("Strands snapshot, reused", "tuned", _STRANDS, "snapshot reused", False),
)
CONTENDERS = (API, STREAM, FLOOR, *PEERS)


class Ours:
    def __init__(self, contender: Contender, services: Services) -> None:
        self._stack, self._function = Stack(services), contender.variant
        self.seed = self._stack.seed

    def start(self, endpoints: Mapping[str, str]) -> Function:
        return self._stack.function(self._function, endpoints)

    def event(self, session: str, text: str = "", key: str = "") -> Event:
        return send_event(session, self._stack.key, text, key)


class Theirs:
    def __init__(self, contender: Contender, services: Services, ending: ExitStack) -> None:
        self._program, store = contender.program, f"peer-{uuid.uuid4().hex[:8]}"
        services.aws("s3").create_bucket(Bucket=store)
        if keys := self._program.keys:
            services.aws("dynamodb").create_table(
                TableName=store,
                BillingMode="PAY_PER_REQUEST",
                AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in keys],
                KeySchema=[
                    {"AttributeName": key, "KeyType": kind}
                    for key, kind in zip(keys, ("HASH", "RANGE"), strict=False)
                ],
            )
        self._env = {
            "BENCH_STORE": store,
            "BENCH_MODEL": workload.MODEL,
            "BENCH_SYSTEM": workload.SYSTEM,
            "BENCH_WINDOW": str(workload.WINDOW),
            "BENCH_TUNING": contender.variant,
        }
        # Apart from those that are measured, so that seeding is not in their peak memory.
        self._seeder = ending.enter_context(self.start(services.direct))

    def start(self, endpoints: Mapping[str, str]) -> Handler:
        file = ROOT / "benchmarks/functions" / self._program.file
        return Handler(file, builds.packages(self._program.packages), {**self._env, **endpoints})

    def seed(self, rounds: int) -> str:
        session = str(uuid.uuid4())
        self._seeder.call("seed", session, workload.history(rounds))
        return session

    def event(self, session: str, text: str = "", key: str = "") -> Event:
        return send_event(session, "unread", text, key)


Installed = Ours | Theirs


def install(contender: Contender, services: Services, ending: ExitStack) -> Installed:
    return Theirs(contender, services, ending) if contender.program else Ours(contender, services)


def versions() -> str:
    named = {
        "langchain": ["langchain-community"],
        "langgraph": ["langchain", "langgraph-checkpoint-aws"],
        "strands": ["strands-agents"],
        "floor": ["openai", "boto3"],
    }
    return ", ".join(f"{n} {builds.version(where, n)}" for where in named for n in named[where])

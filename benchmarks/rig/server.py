"""`turnkeep serve`, as a developer starts it."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from benchmarks import workload
from benchmarks.rig.function import await_port
from benchmarks.rig.process import Process
from tests.deployment.programs import free_port

TURNKEEP = Path(sys.executable).with_name("turnkeep")

_KEY = "bench-key-for-loopback-only"


@dataclass(frozen=True)
class Server:
    process: Process
    client: httpx2.Client


@contextmanager
def serve(arguments: Sequence[object], env: Mapping[str, str]) -> Iterator[Server]:
    port = free_port()
    command = [TURNKEEP, "serve", "--port", str(port), "--api-key", _KEY, *arguments]
    client = httpx2.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {_KEY}"},
        timeout=120,
        trust_env=False,
    )
    with closing(Process(command, {"TURNKEEP_MODEL": workload.MODEL, **env})) as process, client:
        await_port(process, port)
        client.get("/health").raise_for_status()
        yield Server(process, client)

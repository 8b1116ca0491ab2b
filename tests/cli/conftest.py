import json
import os

import pytest
from click.testing import CliRunner

from tests.support.aws import new_dynamo_store
from turnkeep.cli import users
from turnkeep.cli.root import turnkeep
from turnkeep.stores import SqliteStore


class Cli:
    """Runs commands in this process, on the store that `where` names."""

    def __init__(self, *where, store=None):
        self.where, self.store = [str(part) for part in where], store

    def __call__(self, *arguments, input=None, code=0):
        arguments = [*map(str, arguments), *self.where]
        result = CliRunner().invoke(turnkeep, arguments, input, catch_exceptions=False, color=True)
        assert result.exit_code == code, result.output
        return result

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    def load(self, *sessions, options=(), code=0):
        lines = "".join(f"{json.dumps(session)}\n" for session in sessions)
        return self("sessions", "import", *options, input=lines, code=code)

    def exported(self, *arguments):
        lines = self("sessions", "export", *arguments).stdout_bytes.splitlines()
        return [json.loads(line) for line in lines]

    def texts(self, *arguments):
        return [m["content"] for m in self.json("sessions", "show", *arguments)["messages"]]


def session(session_id, *texts, **fields):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"id": session_id, "messages": messages, **fields}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("TURNKEEP_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(users, "sleep", lambda seconds: None)


@pytest.fixture
def cli(tmp_path):
    with SqliteStore(tmp_path / "data" / "turnkeep.db") as store:
        yield Cli("--data", tmp_path / "data", store=store)


@pytest.fixture
def dynamo_cli(aws):
    store = new_dynamo_store()
    return Cli("--table", store.table, "--bucket", store.bucket, store=store)


@pytest.fixture(params=["cli", "dynamo_cli"])
def any_cli(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def model(provider, monkeypatch):
    """The fake provider, as the environment's."""
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    monkeypatch.setenv("OPENAI_API_KEY", provider.api_key)
    monkeypatch.setenv("TURNKEEP_MODEL", "m")
    provider.default = lambda request: f"You said: {request.text}"
    return provider

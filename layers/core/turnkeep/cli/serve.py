"""`turnkeep serve`."""

import contextlib
import errno
import logging
import shlex
import signal
from urllib.parse import quote

import click

from turnkeep.accounts.keys import Keys
from turnkeep.accounts.providers import Provider
from turnkeep.cli import options
from turnkeep.cli.default_provider import default_provider, local_model_option
from turnkeep.cli.terminal import inert, note, say
from turnkeep.cli.where import Where, where_options
from turnkeep.environment import Environment
from turnkeep.http.local import LocalServer
from turnkeep.rules.names import DEFAULT
from turnkeep.tools import Runnable


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, help="On loopback; 0 takes a free one."
)
@click.option("--api-key", metavar="KEY", help="Make this key valid for the tenant `default`.")
@options.tools
@local_model_option
@where_options(stack=False)
def serve(
    where: Where, port: int, api_key: str | None, tools: list[Runnable], local_model: str | None
) -> None:
    """Serve the API and the console on this machine, and run the worker."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    environment, store = Environment.read(), where.open()

    # The port is taken first, so that nobody waits for a download only to hear that it is in use.
    def provider() -> Provider:
        return chosen()

    try:
        server = LocalServer(
            store,
            provider,
            local_tools={DEFAULT: tools},
            port=port,
            cors_origins=environment.cors_origins,
            lease_seconds=environment.lease_seconds,
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise click.ClickException(f"Port {port} is in use. Choose another with --port.") from None
    chosen = default_provider(environment, store, local_model)
    keys = server.deployment.authenticator.keys
    if api_key is None:
        api_key = _own_key(where, keys)
    else:
        keys.register(DEFAULT, api_key, "serve --api-key")

    agent = server.deployment.agents.get(DEFAULT, DEFAULT)
    has_model = environment.model or local_model or (agent and (agent.model or agent.provider))
    _log_to_stderr()
    with contextlib.suppress(KeyboardInterrupt), server:
        _introduce(server.url, api_key, where, tools)
        if environment.has_provider and not has_model:
            note("That needs a model's name, and none is set. Start again with TURNKEEP_MODEL.")
        server.wait()
    note("Stopped.")


def _own_key(where: Where, keys: Keys) -> str:
    """The key that an earlier start made, unless it was revoked, or else a new one."""
    file = where.folder / (f"api-key.{quote(where.table, safe='')}" if where.table else "api-key")
    with contextlib.suppress(FileNotFoundError):
        found = keys.find(key := file.read_text(errors="replace").strip())
        if found and found.tenant == DEFAULT:
            return key
    key, _ = keys.create(DEFAULT, "serve")
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    file.touch(0o600)
    file.write_text(f"{key}\n")
    return key


def _introduce(url: str, key: str, where: Where, tools: list[Runnable]) -> None:
    authorization = shlex.quote(f"Authorization: Bearer {key}")
    granted = f"Tools    {', '.join(tool.spec.name for tool in tools)}\n" if tools else ""
    say(
        f"Serving on {url}, from {where}. Ctrl-C stops it.\n\n"
        f"API key  {key}\n"
        f"Console  {url}/console#key={quote(key, safe='')}\n"
        f"{granted}\n"
        f"curl {url}/v1/sessions/user123/turns \\\n"
        f"  -H {authorization} \\\n"
        """  -H 'Content-Type: application/json' -d '{"content": "Hello, I am muzi."}'\n"""
    )


class _InertFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_InertFormatter())
    logger = logging.getLogger("turnkeep")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False

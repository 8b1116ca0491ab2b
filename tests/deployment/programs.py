"""Other programs, run as a user would run them, on loopback."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def locked(environment, name):
    """A program in one of the environments that `make test-deploy` sets up."""
    path = ROOT / f".venv-{environment}" / "bin" / name
    if not path.exists():
        pytest.skip(f"{path} is missing; `make test-deploy` installs it")
    return path


def run(*command, env=None, cwd=ROOT, input=None, status=0):
    """What a command prints. It must end with `status`."""
    done = subprocess.run(
        command, env=os.environ | (env or {}), cwd=cwd, input=input, capture_output=True, text=True
    )
    assert done.returncode == status, (
        f"{command} gave {done.returncode}:\n{done.stdout}\n{done.stderr}"
    )
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(*command, port, log, env=None, cwd=ROOT, patience=60):
    """Run a server once it accepts on `port`, and kill it and its children afterwards."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def accepts():
        assert process.poll() is None, f"{command} ended:\n{log.read_text()}"
        return is_open(port)

    try:
        eventually(accepts, patience)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        # A child may hold the port for a moment longer, and would pass for the next server.
        eventually(lambda: not is_open(port))


def eventually(check, patience=60):
    """The first true value of `check()`."""
    deadline = time.monotonic() + patience
    while not (value := check()):
        assert time.monotonic() < deadline, f"{check.__name__} was false for {patience} s"
        time.sleep(0.1)
    return value

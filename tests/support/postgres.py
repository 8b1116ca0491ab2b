"""A PostgreSQL server of the tests' own, from Debian's binaries, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def postgres_server():
    """Yield the port. The superuser is `postgres`, and its password is `postgres`."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("PostgreSQL's server is not installed (apt-get install postgresql)")
    user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.

    with tempfile.TemporaryDirectory(prefix="turnkeep-postgres-") as folder:

        def run(program, *arguments):
            command = [found[-1].with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text("postgres")
        if user:
            shutil.chown(folder, user)
            shutil.chown(Path(folder, "password"), user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        access = ["--username=postgres", "--auth=scram-sha-256", "--pwfile=password"]
        run("initdb", *access, "--encoding=UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync=off"
        run("pg_ctl", "start", "--log=log", "-o", options)
        try:
            yield port
        finally:
            run("pg_ctl", "stop", "--mode=immediate")

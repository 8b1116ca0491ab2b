"""The command as a process of its own, on pipes or on a terminal."""

import os
import pty
import select
import subprocess
import sys
from contextlib import contextmanager

COMMAND = (sys.executable, "-m", "turnkeep.cli")


class Running:
    def __init__(self, process, descriptor):
        self.process, self.output = process, b""
        self._descriptor, self._seen = descriptor, 0

    def expect(self, text):
        """Read until `text` comes, and return what is new up to its end."""
        while (at := self.output.find(text.encode(), self._seen)) < 0:
            assert select.select([self._descriptor], [], [], 60)[0], self.output
            more = os.read(self._descriptor, 65536)
            assert more, self.output
            self.output += more
        start, self._seen = self._seen, at + len(text.encode())
        return self.output[start : self._seen].decode()

    def type(self, text):
        os.write(self._descriptor, text.encode())


@contextmanager
def piped(*arguments):
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            yield Running(process, process.stdout.fileno())
        finally:
            process.kill()


@contextmanager
def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen([*COMMAND, *map(str, arguments)], env=env, **streams) as process:
        os.close(theirs)
        try:
            yield Running(process, ours)
        finally:
            process.kill()
            os.close(ours)

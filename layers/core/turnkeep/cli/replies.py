"""Showing a reply as it is written: as Markdown on a terminal, and as plain text elsewhere."""

import itertools
from collections.abc import Iterator

import click
from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, Group
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment

from turnkeep.cli.terminal import inert

# rich drops what looks like HTML, such as the end of `List<int>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


class PlainReply:
    """The text as it comes."""

    def __init__(self) -> None:
        self._is_open = False
        self._held = ""

    def write(self, text: str) -> None:
        # The two halves of a Windows line end may come apart.
        text, self._held = self._held + text, "\r" if text.endswith("\r") else ""
        click.echo(inert(text.removesuffix("\r")), nl=False)
        self._is_open = True

    def draw(self) -> None:
        """Nothing waits to be drawn."""

    def end(self) -> None:
        if self._is_open:
            click.echo()
        self._is_open, self._held = False, ""


class MarkdownReply:
    """Finished blocks are printed once, and only the last is redrawn, however long the reply."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._text = ""
        self._live: Live | None = None

    def write(self, text: str) -> None:
        if self._live is None:
            self._live = Live(
                console=self._console,
                # The cursor rests on an empty line, or the echo of Ctrl-C would wrap a full one.
                get_renderable=lambda: Group(_Block(self._text, self._console.height - 2), ""),
                # A redraw from rich's own thread, in the middle of a print, leaves stale lines.
                auto_refresh=False,
                transient=True,
            )
            self._live.start()
        self._text += text
        if "\n" in text:
            self._print_finished()

    def draw(self) -> None:
        """Show the block that is being written."""
        if self._live is not None:
            self._live.refresh()

    def end(self) -> None:
        if self._live is not None:
            text, self._text = self._text, ""
            self._live.stop()
            self._live = None
            self._console.print(_Block(text))

    def _print_finished(self) -> None:
        # A line that is still being written may yet join the block before it.
        *lines, open_line = self._text.replace("\r\n", "\n").split("\n")
        tokens = _PARSER.parse(inert("\n".join(lines)))
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        if len(starts) > 1:
            self._text = "\n".join([*lines[starts[-1] :], open_line])
            self._console.print(_Block("\n".join(lines[: starts[-1]])))
            self._console.print()


class _Block:
    def __init__(self, text: str, tail: int = 0) -> None:
        # A link shows its address, so that it cannot pass for another.
        self._markdown = Markdown("", hyperlinks=False)
        self._markdown.parsed = _PARSER.parse(inert(text))
        for token in self._markdown.parsed:
            for part in token.children or ():
                if part.type == "softbreak":  # A model means its line ends, as in a poem.
                    part.type = "hardbreak"
        self._tail = max(tail, 0)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        lines = console.render_lines(self._markdown, options.reset_height(), pad=False)
        lines = list(itertools.dropwhile(lambda line: not any(s.text for s in line), lines))
        for line in lines[-self._tail :]:
            # Markdown decodes entities and percent signs, which can spell a control character.
            yield from (Segment(inert(segment.text), segment.style) for segment in line)
            yield Segment.line()

"""The tools that every tenant has."""

from collections.abc import Mapping

from turnkeep.tools.protocol import Runnable
from turnkeep.tools.remote import LambdaTool


def builtin_tools(functions: Mapping[str, str] | None = None) -> list[Runnable]:
    """A tool named in `functions` runs in that Lambda; the others run in this process."""
    from turnkeep.tools.browser import open_browser
    from turnkeep.tools.clock import get_current_time, get_date

    functions = functions or {}
    clocks: list[Runnable] = [
        LambdaTool(functions[each.name], each.spec) if each.name in functions else each
        for each in (get_date, get_current_time)
    ]
    return [*clocks, open_browser]

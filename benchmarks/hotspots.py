"""Where the built api function spends its time: the place to start when a target is missed."""

import re
from collections import Counter
from collections.abc import Iterator

from benchmarks import workload
from benchmarks.report import Options, Table
from benchmarks.rig import builds
from benchmarks.rig.services import running_services
from benchmarks.rig.stack import Stack, send_event

SHOWN = 20


def run(options: Options) -> Iterator[Table]:
    turns = 20 if options.quick else 100
    with running_services() as services:
        stack = Stack(services)
        session = stack.seed(workload.WINDOW)
        with stack.function("api", services.direct | {"PYTHONPROFILEIMPORTTIME": "1"}) as function:
            function.request(send_event(session, stack.key))
            imports = re.findall(
                r"import time: +(\d+) \| +\d+ \| +(\w+)", function.process.printed()
            )
            profile = function.call(
                "profile", [send_event(session, stack.key) for _ in range(turns)]
            )

    by_package: Counter[str] = Counter()
    for microseconds, package in imports:
        by_package[package] += int(microseconds) / 1000
    note = f"{len(imports)} modules take {by_package.total():.0f} ms in all."
    yield Table(
        "Imports up to the first reply", ["Package", "ms"], by_package.most_common(SHOWN), note
    )

    packages, functions, calls = Counter(), Counter(), Counter()
    for path, name, count, seconds in profile:
        file = path.removeprefix(f"{builds.packages('turnkeep')}/")
        packages["Python's own" if file == path else file.partition("/")[0]] += seconds
        place = f"`{file.rpartition('python3.13/')[2]}` `{name}`"
        functions[place] += seconds
        calls[place] += count
    note = "The profiler adds to every call, so compare shares and not times."
    shares = [
        [name, 100 * own / packages.total()] for name, own in packages.most_common(SHOWN // 2)
    ]
    yield Table("A warm turn, by package", ["Package", "% of CPU"], shares, note)
    rows = [
        [n, calls[n] / turns, 100 * s / functions.total()] for n, s in functions.most_common(SHOWN)
    ]
    yield Table("A warm turn, by function", ["Function", "Calls", "% of CPU"], rows)

"""A turn through turnkeep's built functions, a hand-written floor, LangChain and Strands."""

from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.peers import chart, tables
from benchmarks.peers.contenders import CONTENDERS, STREAM, install
from benchmarks.peers.stress import measure_stress
from benchmarks.peers.turns import LONGEST, measure_turns
from benchmarks.report import Options, Table, progress
from benchmarks.rig.services import running_services


def run(options: Options) -> Iterator[Table]:
    with running_services() as services, ExitStack() as ending:
        installed = {contender: install(contender, services, ending) for contender in CONTENDERS}
        passes, longest = (1, 2000) if options.quick else (5, LONGEST)
        results = measure_turns(services, installed, passes, longest)
        yield from (tables.speed(results), tables.cost(results), tables.length(results))
        chart.draw(results, options.chart)
        progress(f"drew {options.chart}")

        # The two functions run the same turn, and the stress needs one that can be forked.
        del installed[STREAM]
        yield tables.stress({c: measure_stress(services, each) for c, each in installed.items()})

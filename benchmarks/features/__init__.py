"""Everything but the plain turn. Each part also runs alone, as in `features.inputs`."""

from collections.abc import Iterator

from benchmarks.features import extras, inputs, operations
from benchmarks.report import Options, Table


def run(options: Options) -> Iterator[Table]:
    for part in (extras, operations, inputs):
        yield from part.run(options)

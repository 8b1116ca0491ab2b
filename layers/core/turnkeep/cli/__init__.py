"""The `turnkeep` command."""

import io
import sys
from importlib.util import find_spec

_EXTRA = ("click", "rich", "waitress", "jwt", "aws_lambda_powertools")


def main() -> None:
    """Run the command line, or say how to install it."""
    if not all(map(find_spec, _EXTRA)):
        sys.exit("The command line needs an extra. In turnkeep's clone, run: pip install '.[cli]'")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    from turnkeep.cli.root import turnkeep

    turnkeep(prog_name="turnkeep")

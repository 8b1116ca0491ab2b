"""The figures as tables, each with its targets."""

from collections.abc import Callable, Iterable

from benchmarks import workload
from benchmarks.peers.contenders import API, FLOOR, PEERS, STREAM, Contender, versions
from benchmarks.peers.stress import AT_ONCE, MODEL_SECONDS, Stress
from benchmarks.peers.turns import LENGTHS, Figures
from benchmarks.report import Cell, Table, Target, series, show
from benchmarks.rig.samples import Samples
from benchmarks.rig.tap import MODEL_MS, STORAGE_MS

Results = dict[Contender, Figures]
Figure = Callable[[Samples], float]

OURS = (API, STREAM)
DEFAULTS = [peer for peer in PEERS if peer.kind == "default"]
ON_DYNAMODB = [peer for peer in PEERS if peer.is_on_dynamodb]
TUNINGS = (
    "Tunings: *pruned* stores only the window, *exit* saves one checkpoint a turn, *gzip* "
    "compresses it, and *reused* keeps clients between requests and does not stream from the model."
)
AT_LENGTHS = f"at {series(*LENGTHS)} rounds"


def cpu(samples: Samples) -> float:
    return samples.median("cpu")


def added(samples: Samples) -> float:
    return samples.median("added")


def waits(samples: Samples) -> float:
    return samples.median("waits")


def writes(samples: Samples) -> float:
    return samples.write_units


def speed(results: Results) -> Table:
    rows = [
        [
            label(contender),
            series(cpu(figures.cold), added(figures.cold)),
            _by_length(figures, cpu),
            _by_length(figures, added),
            _by_length(figures, waits),
            figures.memory,
        ]
        for contender, figures in results.items()
    ]
    fastest_cold = min(cpu(results[peer].cold) for peer in PEERS)
    targets = [
        Target(
            f"Cold CPU, the fastest peer over the {ours.variant} function",
            fastest_cold / cpu(results[ours].cold),
            at_least=2,
            unit="x",
        )
        for ours in OURS
    ]
    dynamodb_defaults = [peer for peer in ON_DYNAMODB if peer.kind == "default"]
    leads = (
        ("Warm CPU, the best default", cpu, DEFAULTS, 2),
        ("Warm CPU, the best tuning", cpu, PEERS, 1),
        ("Time added, the best default on DynamoDB", added, dynamodb_defaults, 2),
        ("Time added, the best tuning on DynamoDB", added, ON_DYNAMODB, 1.5),
    )
    for name, figure, peers, wanted in leads:
        lead = min(_lead(results, figure, peers, length) for length in LENGTHS)
        targets.append(Target(f"{name} over ours", lead, at_least=wanted, unit="x"))
    fewest, *_, most = sorted(len(figures.warm[LENGTHS[0]]) for figures in results.values())
    note = (
        f"Medians of {len(results[API].cold)} cold starts, and of {fewest} warm turns for a peer "
        f"and {most} for the rest, "
        f"on Python 3.13, all precompiled. Messages have {workload.QUESTION} characters, "
        f"replies {workload.REPLY} and the prompt {workload.PROMPT:,}; the window is "
        f"{workload.WINDOW} rounds. Each storage call takes {STORAGE_MS} ms. The model takes "
        f"{MODEL_MS} ms, which is not counted. Only turnkeep authenticates, logs and records "
        "usage. A target is held to the api function at its worst length. A peer marked † does "
        f"not keep the transcript. Versions: {versions()}."
        f"\n\n{TUNINGS}{_breaks(results)}"
    )
    columns = ["Function", "Cold: CPU / elapsed, ms", f"Warm CPU {AT_LENGTHS}, ms"]
    columns += ["Time added, ms", "Storage waits", "Peak MB"]
    return Table("Speed", columns, rows, note, targets)


def cost(results: Results) -> Table:
    rows = [
        [
            label(contender),
            _by_length(figures, writes) if contender.is_on_dynamodb else None,
            _by_length(figures, lambda s: s.units("read")) if contender.is_on_dynamodb else None,
            _by_length(figures, lambda s: s.units("s3_put")),
            _by_length(figures, lambda s: s.units("s3_get")),
        ]
        for contender, figures in results.items()
    ]
    targets = [
        Target("Write units, with index and usage", _worst(results[API], writes), at_most=10)
    ]
    uncompressed = [peer for peer in ON_DYNAMODB if "gzip" not in peer.variant]
    for which, peers in (("uncompressed peer", uncompressed), ("peer", ON_DYNAMODB)):
        keepers = [peer for peer in peers if peer.keeps_transcript]
        for name, lead, wanted in (
            (f"10 rounds, the best {which}", _lead(results, writes, peers, 10), 2),
            (f"100, the best {which} with a transcript", _lead(results, writes, keepers, 100), 15),
        ):
            targets.append(Target(f"At {name} over ours", lead, at_least=wanted, unit="x"))
    columns = ["Function", f"Write units {AT_LENGTHS}", "Read units", "S3 puts and lists"]
    note = (
        "For one turn, worked out from each request on the wire and the items before and after "
        "it, by DynamoDB's published rules."
    )
    return Table("Cost", [*columns, "S3 gets"], rows, note, targets)


def length(results: Results) -> Table:
    accounts = ("table", "index", "usage", "read")
    rows = [
        [contender.name, rounds, cpu(s), added(s), waits(s), *map(s.units, accounts)]
        for contender in (*OURS, FLOOR)
        for rounds, s in results[contender].warm.items()
    ]
    ours, floor = results[API], results[FLOOR]
    longest = max(ours.warm)
    over_floor = max(cpu(ours.warm[rounds]) / cpu(floor.warm[rounds]) for rounds in ours.warm)
    growth = cpu(ours.warm[longest]) / cpu(ours.warm[LENGTHS[0]])
    targets = [
        Target("Storage waits in sequence", _worst(ours, waits), at_most=3),
        Target("Write units on the table", _worst(ours, lambda s: s.units("table")), at_most=8),
        Target("Write units on the index", _worst(ours, lambda s: s.units("index")), at_most=2),
        Target("Read units", _worst(ours, lambda s: s.units("read")), at_most=7),
        Target("CPU over the floor's", over_floor, at_most=1.25, unit="x"),
        Target(f"CPU at {longest:,} rounds over CPU at 10", growth, at_most=1.25, unit="x"),
        Target("Peak memory", max(results[each].memory for each in OURS), at_most=128, unit=" MB"),
    ]
    columns = ["Function", "Rounds", "CPU, ms", "Time added, ms", "Storage waits"]
    columns += ["Write units: table", "Index", "Usage", "Read units"]
    return Table("Against the floor, as a session grows", columns, rows, targets=targets)


def stress(results: dict[Contender, Stress]) -> Table:
    ours = results[API]
    return Table(
        "Under stress",
        ["Function", f"{AT_ONCE} sends at once: acknowledged", "Kept", "Copies of a retried send"],
        [[label(contender), *outcome] for contender, outcome in results.items()],
        f"{AT_ONCE} warm instances send to one session, and the model takes {MODEL_SECONDS} s. The "
        "retry has the same `Idempotency-Key`. Kept means shown to the model on the next turn.",
        [
            Target("Sends acknowledged and kept", min(ours[:2]), at_least=AT_ONCE),
            Target("Copies of a retried send", ours.copies, at_least=1, at_most=1),
        ],
    )


def label(contender: Contender) -> str:
    return contender.name + ("" if contender.keeps_transcript else " †")


def _by_length(figures: Figures, figure: Figure) -> Cell:
    cells = [figure(figures.warm[n]) if n in figures.warm else "breaks" for n in LENGTHS]
    return series(*cells) if any(cell not in (0, "breaks") for cell in cells) else None


def _lead(results: Results, figure: Figure, peers: Iterable[Contender], rounds: int) -> float:
    """The best figure among the peers that work at this length, over ours."""
    theirs = (results[peer].warm.get(rounds) for peer in peers)
    return min(map(figure, filter(None, theirs))) / figure(results[API].warm[rounds])


def _worst(figures: Figures, figure: Figure) -> float:
    return max(map(figure, figures.warm.values()))


def _breaks(results: Results) -> str:
    return "".join(
        f"\n\n{contender.name} breaks at {show(rounds)} rounds: `{reason}`"
        for contender, figures in results.items()
        for rounds, reason in figures.broken.items()
    )

"""Time and peak memory of subnetlap, beside other libraries at their best in the same run.

    python -m experiments.benchmark [--rows lenet mlp resnet] [--device cuda] [--quick]

Each row prints a Markdown table and writes OUT/benchmark-ROW.json. Every contender runs in a fresh
process, is warmed up, and counts with its fastest of three runs (two, if they are long); the rows
greedy, gram, large, memory, influence-* and default-* run once. Peak memory is above the process
with its model and data, but in default-* that of the whole process. A row fails if its contenders'
results differ. Run it on an otherwise idle machine.

To judge a change, run with `--ours-only --out before`, and then `--ours-only --baseline before`.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from experiments.benchmark import (
    absolute,
    blocks,
    choosing,
    decisions,
    default,
    gradients,
    gramian,
    influence,
    kronecker,
    scaling,
    serving,
    versus,
)
from experiments.benchmark.measure import Options
from experiments.benchmark.processes import ContenderError, preload
from experiments.benchmark.report import MismatchError, Report, machine
from experiments.benchmark.versus_cases import CASES

ROWS: dict[str, Callable[[Options], Report]] = {
    **{name: partial(default.row, case) for name, case in default.CASES.items()},
    **{name: partial(versus.row, case) for name, case in CASES.items()},
    **{name: partial(kronecker.row, case) for name, case in kronecker.CASES.items()},
    "greedy": absolute.greedy,
    **{name: partial(serving.row, case) for name, case in serving.CASES.items()},
    "serve-decisions": decisions.row,
    "botorch": blocks.row,
    "gramian": gramian.row,
    "gradients": gradients.row,
    **{name: partial(influence.row, case) for name, case in influence.CASES.items()},
    "choose": choosing.row,
    "gram": absolute.gram,
    "large": absolute.large,
    "memory": absolute.memory,
    "resnet50": absolute.resnet50,
    "scaling": scaling.row,
}
# Each takes seconds to import, which every contender's process would otherwise repeat. By module,
# the rows that need it.
SLOW_IMPORTS = {
    "experiments.benchmark.__main__": set(ROWS),
    "torch._dynamo": set(ROWS),
    "torchvision": {
        *("resnet", "resnet-224", "last-block", "last-layer", "memory", "kron-resnet"),
        *("serve-resnet", "serve-imagenet", "serve-decisions", "default-resnet20"),
    },
    "transformers.models.distilbert.modeling_distilbert": {
        "distilbert",
        "greedy",
        "serve-distilbert",
        "default-distilbert",
        "default-tagger",
    },
    "botorch": {"botorch"},
    "timm": {"resnet50", "default-imagenet"},
}
PEER_IMPORTS = {
    "laplace.curvature.backpack": {*CASES, *kronecker.CASES},
    "torchjd.autogram": {"gramian"},
    "opacus": {"gradients"},
    "kronfluence": set(influence.CASES),
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the rows, also those after one that fails, and exit with an error if any did."""
    rows, options = _parse(arguments)
    imports = SLOW_IMPORTS if options.ours_only else SLOW_IMPORTS | PEER_IMPORTS
    if not options.in_process:
        preload(module for module, users in imports.items() if users.intersection(rows))
    options.out.mkdir(parents=True, exist_ok=True)
    print(", ".join(f"{name}: {value}" for name, value in machine(options).items()), end="\n\n")
    if options.quick:
        print("A quick run: models, data and subnets are far smaller than the titles say.\n")
    failed = []
    for name in rows:
        path = options.out / f"benchmark-{name}.json"
        path.unlink(missing_ok=True)  # A failed row must not leave older figures behind.
        start = time.perf_counter()
        try:
            report = ROWS[name](options)
        except (ContenderError, MismatchError) as error:
            print(f"FAILED {name}: {error}\n", file=sys.stderr)
            failed.append(name)
            continue
        if options.baseline:
            report.compare_with(options.baseline / path.name)
        report.write(path, options, time.perf_counter() - start)
        print(report.markdown(), flush=True)
    if failed:
        sys.exit(f"Failed rows: {', '.join(failed)}")


def _parse(arguments: Sequence[str] | None) -> tuple[list[str], Options]:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.benchmark",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    switch = partial(add, action="store_true")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    add("--device", default="cpu", help="cpu or cuda")
    add("--out", type=Path, default=Path("results"), help="folder for JSON files and the figure")
    add("--baseline", type=Path, help="the --out of an earlier run, whose times to divide by")
    switch("--quick", help="tiny sizes, no download: the figures mean nothing")
    switch("--ours-only", help="skip the other libraries, and the checks")
    switch("--all-settings", help="search all of laplace-torch's settings (slow; always on a GPU)")
    switch("--in-process", help="start no processes, as for a debugger: the peaks mean nothing")
    parsed = vars(parser.parse_args(arguments))
    rows = parsed.pop("rows")
    options = Options(**parsed)
    if options.baseline and options.baseline.resolve() == options.out.resolve():
        parser.error("this run would overwrite --baseline; give another folder in --out.")
    for name in rows:
        if options.baseline and not (options.baseline / f"benchmark-{name}.json").exists():
            parser.error(f"--baseline has no row {name}; choose those that it has with --rows.")
    return rows, options


if __name__ == "__main__":
    main()

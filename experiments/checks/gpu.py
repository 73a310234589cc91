"""The device tests and the main benchmark rows on a GPU, in one table, within ten minutes.

    python -m experiments.checks.gpu [--device cuda] [--out results]

It needs pytest, but no network and no laplace-torch. What needs another missing library is listed
as skipped. On a CPU it runs in a quick form, which shows only that the check itself works.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import torch

from experiments.benchmark.__main__ import ROWS, SLOW_IMPORTS
from experiments.benchmark.measure import Options
from experiments.benchmark.processes import ContenderError, preload
from experiments.benchmark.report import MS, PEAK, MismatchError, machine
from experiments.shared.tables import table

ROOT = Path(__file__).parents[2]
MAIN_ROWS = (
    *("default-resnet20", "kron-resnet", "resnet-224", "distilbert"),
    *("last-layer", "serve-resnet", "gram"),
)
QUICK_TESTS = ("tests/devices/test_devices.py", "tests/likelihoods/test_gaussian.py")
QUICK_SELECTION = "full or gaussian or laplace_torch"
# From the start of the check. The rest of the ten minutes is for starting and ending processes.
TESTS_END_SECONDS = 330
ROWS_END_SECONDS = 550
COLUMNS = ("check", "part", "outcome", "ms per example", "peak MB", "forward passes")


@dataclass
class Line:
    """One line of the table. `figures` are its last columns."""

    check: str
    part: str
    outcome: str
    failed: bool = False
    figures: Sequence[float | None] = (None, None, None)

    def cells(self) -> list[str]:
        """Format a cell for each of `COLUMNS`."""
        outcome = f"**FAILED**: {self.outcome}" if self.failed else self.outcome
        figures = ["" if figure is None else f"{figure:,.4g}" for figure in self.figures]
        return [self.check, self.part, outcome, *figures]


def main(arguments: Sequence[str] | None = None) -> None:
    """Write the table to OUT/gpu-check.md, and exit with an error if anything failed."""
    options = _parse(arguments)
    os.environ["HF_HUB_OFFLINE"] = "1"
    start = time.monotonic()
    options = replace(options, deadline=start + ROWS_END_SECONDS)
    lines = [*_test_lines(options), *_benchmark_lines(options)]
    facts = {"device": options.device, **machine(options)}
    facts["seconds"] = round(time.monotonic() - start)
    heading = ", ".join(f"{name}: {value}" for name, value in facts.items())
    if options.quick:
        heading += "\n\nA quick run, of a few tests and tiny models: it says nothing of a GPU."
    text = f"{heading}\n\n{table(COLUMNS, [line.cells() for line in lines])}\n"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "gpu-check.md").write_text(text, encoding="utf-8")
    print(text)
    failed = [f"{line.check} ({line.part})" for line in lines if line.failed]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def _test_lines(options: Options) -> Iterator[Line]:
    """Run the device tests, and count their outcomes in each folder."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "tests.xml")
        status = run_pytest(options, record)
        cases = list(ElementTree.parse(record).iter("testcase")) if record.exists() else []
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        module = case.get("classname") or case.get("name")  # the latter if it was not collected
        if module:
            outcomes[module.split(".")[1]][_outcome(case)] += 1
    for folder, counts in sorted(outcomes.items()):
        summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        yield Line("tests", folder, summary, failed="failed" in counts)
    if status != 0:
        yield Line("tests", "all", f"pytest ended with status {status}", failed=True)


def run_pytest(options: Options, record: Path) -> int:
    """Return pytest's exit status, which is 2 if time ran out. It writes JUnit XML to `record`."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
    command += ["-p", "tests.helpers.device_check", f"--junitxml={record}"]
    command += [f"--device={options.device}", "--ignore=tests/experiments"]
    if options.quick:
        command += [*QUICK_TESTS, "-k", QUICK_SELECTION]
    elif find_spec("xdist"):
        command += ["-n", "auto", "--maxprocesses", "6", "--dist", "loadfile"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            process.wait(TESTS_END_SECONDS)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # so that it still records the tests that ran
    return process.returncode


def _outcome(case: ElementTree.Element) -> str:
    kinds = {child.tag for child in case}
    if kinds & {"failure", "error"}:
        return "failed"
    if "skipped" in kinds:
        return "skipped"
    return "passed"


def _benchmark_lines(options: Options) -> Iterator[Line]:
    """Measure each of the main rows whose libraries are installed, while there is time."""
    if not options.in_process:
        preload(module for module, users in SLOW_IMPORTS.items() if users.intersection(MAIN_ROWS))
    for name in MAIN_ROWS:
        needed = {module.split(".")[0] for module, users in SLOW_IMPORTS.items() if name in users}
        lacking = sorted(library for library in needed if find_spec(library) is None)
        if lacking:
            yield Line(name, "all", f"skipped: needs {', '.join(lacking)}")
        elif time.monotonic() > options.deadline:
            yield Line(name, "all", "no time was left", failed=True)
        else:
            yield from _row_lines(name, options)


def _row_lines(name: str, options: Options) -> Iterator[Line]:
    try:
        report = ROWS[name](options)
    except (ContenderError, MismatchError) as error:
        print(f"FAILED {name}: {error}", file=sys.stderr)
        yield Line(name, "all", str(error).strip().splitlines()[-1], failed=True)
        return
    for line in report.lines:
        figures = [line.get(column) for column in (MS, PEAK, "forward passes")]
        yield Line(name, f"{line['task']}, {line['contender']}", "ran", figures=figures)


def _parse(arguments: Sequence[str] | None) -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.checks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", help="by default cuda, or cpu where there is no GPU")
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the table")
    parser.add_argument("--quick", action="store_true", help="the quick form, on any device")
    parsed = parser.parse_args(arguments)
    has_gpu = torch.cuda.is_available()
    device = parsed.device or ("cuda" if has_gpu else "cpu")
    if device.startswith("cuda") and not has_gpu:
        parser.error("torch finds no GPU. Use --device cpu for the quick form.")
    quick = parsed.quick or device == "cpu"
    return Options(device, quick=quick, ours_only=True, in_process=quick, out=parsed.out)


if __name__ == "__main__":
    main()

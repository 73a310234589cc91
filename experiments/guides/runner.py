"""The command line of a guide's program."""

import argparse
import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout

import torch
from matplotlib.figure import Figure

from experiments.shared import command


def run(
    name: str,
    follow: Callable[[argparse.Namespace], Figure],
    data: str | None,
    arguments: Sequence[str] | None,
) -> None:
    """Follow a guide, and keep what it prints and draws. `data` says what its folder must hold."""

    def experiment(options: argparse.Namespace) -> tuple[str, Figure]:
        torch.manual_seed(options.seed)
        with redirect_stdout(io.StringIO()) as printed:
            figure, seconds = command.timed(follow, options)
        return f"{printed.getvalue()}\n{seconds:.0f} CPU seconds", figure

    command.run(name, experiment, command.parser(follow.__doc__, data).parse_args(arguments))

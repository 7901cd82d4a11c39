"""The `sparseengine` command, with a file for each subcommand."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence

from .._version import __version__
from ..segmentation._options import IneffectiveOption
from . import classify, evaluate, export, info, report, train
from .console import reporting

_COMMANDS = {
    "classify": classify,
    "train": train,
    "evaluate": evaluate,
    "export": export,
    "info": info,
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="sparseengine",
        description="Label point clouds. With no command, print what is installed and will run.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
    options = parser.parse_args(arguments)
    if options.command is None:
        report.run()
        return
    command = _COMMANDS[options.command]
    with reporting(command.AFTER_INTERRUPTION):
        warnings.simplefilter("error", IneffectiveOption)
        command.run(options)

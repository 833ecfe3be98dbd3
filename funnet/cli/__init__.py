"""The `funnet` command."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from funnet import Diverged, Interrupted, __version__
from funnet.cli import predict, reports, train
from funnet.cli.options import complain


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"funnet: error: {message} (see {self.prog} --help)\n")


def command_line() -> argparse.ArgumentParser:
    """The commands' parser. It takes no abbreviated flag, which a later flag could make ambiguous."""
    text = "Neural networks with hand-written backpropagation."
    parser = _Parser(prog="funnet", description=text, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"funnet {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, text: str | None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    train.configure(add("train", train.__doc__))
    predict.configure(add("predict", predict.__doc__))
    for name, command in reports.COMMANDS.items():
        reports.configure(add(name, command.help), command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input is reported in one line, with the status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A narrow encoding must not cost the report.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = command_line().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(message, "warning")  # type: ignore[assignment]
            return options.run(options)
    except BrokenPipeError:  # The reader has gone, as `head` does. Python must not flush to it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        return complain(error)
    except Diverged as error:
        complain(error)
        return 1
    except KeyboardInterrupt as error:
        print("funnet: interrupted", file=sys.stderr)
        return 128 + (error.signal if isinstance(error, Interrupted) else signal.SIGINT)  # As a shell counts.

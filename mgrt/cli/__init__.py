"""The `mgrt` command. Each subcommand is a module with `add_arguments` and `execute`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from mgrt._core.errors import Error
from mgrt.cli import bench, info, plan, run
from mgrt.cli.tables import printable

COMMANDS = {"run": run, "bench": bench, "plan": plan, "info": info}
FAILURE, USAGE, INTERRUPTED = 1, 2, 130

# What a bad file, input or installation raises. Anything else is a bug, and keeps its traceback.
_USER_ERRORS = (Error, OSError, MemoryError, ModuleNotFoundError)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit code."""
    options = _parse(list(sys.argv[1:] if arguments is None else arguments))
    try:
        options.execute(options)
    except Exception as error:
        # An operator's own check, such as that of an index, raises a built-in error that names it.
        if not (isinstance(error, _USER_ERRORS) or hasattr(error, "operator")):
            raise
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"mgrt: error: {printable(message)}", file=sys.stderr)
        return FAILURE
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _parse(words: list[str]) -> argparse.Namespace:
    """In two steps, as argparse's subparsers do not let options stand between positionals."""
    parser = argparse.ArgumentParser(
        prog="mgrt",
        description="Run and time tensor programs.",
        epilog="Options follow the command: see `mgrt COMMAND --help`.",
    )
    parser.add_argument("--version", action="version", version=f"mgrt {info.version()}")
    listed = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        listed.add_parser(name, help=command.__doc__)
    if (name := parser.parse_known_args(words[:1])[0].command) is None:
        parser.exit(USAGE, parser.format_help())
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(prog=f"mgrt {name}", description=command.__doc__)
    command.add_arguments(parser)
    parser.add_argument("--device", default="cpu", help="a comp node, such as gpu0 (default: cpu)")
    parser.set_defaults(execute=command.execute)
    return parser.parse_intermixed_args(words[1:])

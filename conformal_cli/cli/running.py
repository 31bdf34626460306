"""Calling a command's function, and the one mapping of its outcome to an exit code."""

import os
import shlex
import traceback
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from conformal_cli.cli.commands import COMMANDS
from conformal_cli.cli.flags import as_keywords, flags_of
from conformal_cli.cli.terminal import TerminalListener, say
from conformal_cli.errors import ConformalError, MissingColumns
from conformal_cli.listener import LISTENER
from conformal_cli.options import require

CHECK_FAILED = 4
CLOSED_PIPE = 141
_STANDARD_STREAM = "-"


def exit_code(name: str, parsed: Mapping[str, Any], arguments: Sequence[str]) -> int:
    """`arguments` are the command line as it was typed."""
    listener = TerminalListener(parsed["quiet"], parsed["verbose"])
    token = LISTENER.set(listener)
    try:
        return CHECK_FAILED if COMMANDS[name].failed(_called(name, parsed)) else 0
    except BrokenPipeError:
        return CLOSED_PIPE
    except Exception as error:
        listener.make_room()
        if parsed["debug"]:
            traceback.print_exc()
        return _explained(error, arguments)
    finally:
        listener.make_room()
        LISTENER.reset(token)


def _called(name: str, parsed: Mapping[str, Any]) -> Any:
    require(not (parsed["quiet"] and parsed["verbose"]), "--quiet and --verbose exclude each other. Choose one")
    command = COMMANDS[name]
    given = as_keywords(flags_of(command), parsed)
    keywords = {keyword: value for keyword, value in given.items() if keyword in command.keywords.names}
    if "output" in command.keywords.names:
        keywords.setdefault("output", _STANDARD_STREAM)
    function = getattr(import_module(f"conformal_cli.commands.{name}"), name)
    if command.inputs is None:
        return function(**keywords)
    require(parsed["inputs"] or not os.isatty(0), "name an input file, or pipe one in. --help shows examples")
    return function(parsed["inputs"] or [_STANDARD_STREAM], **keywords)


def _explained(error: Exception, arguments: Sequence[str]) -> int:
    if isinstance(error, ConformalError):
        say("check failed" if error.exit_code == CHECK_FAILED else "error", str(error))
        for flags in error.completions if isinstance(error, MissingColumns) else ():
            say("fill in", f"conformal {shlex.join(arguments)} {flags}")
        return error.exit_code
    if isinstance(error, MemoryError):
        say("error", "out of memory. Lower --threads, or split the input")
    else:
        say("internal error", f"{type(error).__name__}: {error}. Run again with --debug to see where")
    return 1

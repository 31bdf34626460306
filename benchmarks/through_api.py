"""A command line as the script that makes the same call of the API, and writes no result."""

import sys

from typer.main import get_command

import conformal_cli
from conformal_cli.cli.app import application
from conformal_cli.cli.commands import COMMANDS, as_keywords, flags_of

name, *words = sys.argv[1:]
parsed = get_command(application({name: flags_of(COMMANDS[name])})).make_context(name, words).params
parsed = {flag: list(value) if isinstance(value, tuple) else value for flag, value in parsed.items()}
keywords = as_keywords(flags_of(COMMANDS[name]), parsed)
for for_output in ("output", "to", "json", "quiet"):
    keywords.pop(for_output, None)
if name == "predict":
    for _ in conformal_cli.predict_batches(parsed["inputs"], **keywords):
        pass
else:
    getattr(conformal_cli, name)(parsed["inputs"], **keywords)

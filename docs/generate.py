"""The pages that are made from the code. `make docs` writes them, and a test fails if they are out of date."""

import json
from pathlib import Path

import msgspec

from conformal_cli.cli.commands import COMMANDS, flags_of
from conformal_cli.options import CLASSIFIER, COLUMNS, INPUT, REGRESSION, RUNNING
from conformal_cli.schema.drift_state import DriftState
from conformal_cli.threshold import Threshold

OF_COLUMNS = (COLUMNS, CLASSIFIER, REGRESSION)
INTRODUCTION = """# Command reference

Inputs are positional: files, folders, quoted globs, or `s3://` and `gs://` addresses. None, or `-`, is standard input.
The [exit codes](cron.md#what-an-unattended-run-can-rely-on) are the same for every command.

`conformal --version` prints the version. On every command, `-h` shows the common flags and `--help` all of them.
`conformal --install-completion`
sets up shell completion, and `--show-completion` prints the script instead.
"""


def table(flags):
    lines = ["| Flag | Meaning |", "|---|---|"]
    for flag in flags:
        usage = " ".join(filter(None, [", ".join(flag.names), flag.metavar]))
        lines.append("| `{}` | {} |".format(usage.replace("|", r"\|"), flag.help.replace("*", r"\*")))
    return "\n".join(lines)


def reference():
    parts, shared = [INTRODUCTION.rstrip()], {group: {} for group in (*OF_COLUMNS, INPUT, RUNNING)}
    for name, command in COMMANDS.items():
        flags = flags_of(command)
        for flag in flags:
            shared.get(flag.group, {})[flag.spec.name] = flag
        columns = ", ".join(f"`{flag.names[0]}`" for flag in flags if flag.group in OF_COLUMNS)
        own = table(flag for flag in flags if flag.group not in shared)
        parts += [f"## {name}", " ".join(command.about.split()), own, f"Column flags: {columns}."]
    parts += [
        "## Column flags",
        "[Inputs](inputs.md#columns) lists the names that need no flag.",
        table(flag for group in OF_COLUMNS for flag in shared[group].values()),
    ]
    parts += ["## Flags of every command that reads rows", table([*shared[INPUT].values(), *shared[RUNNING].values()])]
    return "\n\n".join(parts) + "\n"


def with_infinities(part):
    """msgspec overrules the type of a number that may also be written "inf"."""
    return part | {"type": ["number", "string"]} if part.get("pattern") == "^-?inf$" else part


def schema(document):
    text = json.dumps(msgspec.json.schema(document)).replace("StoredLayout", "Layout")
    described = json.loads(text, object_hook=with_infinities)
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | described, indent=1) + "\n"


def pages():
    return {
        "commands.md": reference(),
        "threshold.schema.json": schema(Threshold),
        "drift-state.schema.json": schema(DriftState),
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (Path(__file__).parent / name).write_text(text)

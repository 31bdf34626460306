"""A command line as the script that makes the same call of the API, and writes nothing."""

import sys

import conformal_cli
from conformal_cli.cli.app import command_named

name, *words = sys.argv[1:]
values = command_named(name).plain_values(words)
inputs = values.pop("inputs")
for own in ("output", "to", "quiet"):
    values.pop(own, None)
if name == "predict":
    for _ in conformal_cli.predict_batches(inputs, **values):
        pass
else:
    getattr(conformal_cli, name)(inputs, **values)

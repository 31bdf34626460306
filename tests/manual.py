"""Running the examples of a Markdown page in the current folder.

`sh` and `python` blocks must succeed. In a `console` block, the lines below each `$` must appear in its output, in
order, with `...` for any others. A comment above a block, such as <!-- services -->, hands it to another test.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import SAMPLES

_BLOCK = re.compile(r"(?:<!-- (\w+) -->\n)?```(sh|console|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, marker=""):
    return [(kind, code) for own, kind, code in _BLOCK.findall(page.read_text()) if own == marker]


def run_shell(script, codes=(0,)):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        env=environment,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert result.returncode in codes, f"{script}\n{result.stdout}"
    return result.stdout


def run_page(page, marker="", change=str):
    os.symlink(SAMPLES, "sample_data")
    for kind, code in blocks(page, marker):
        if kind == "python":
            exec(change(code), {})
        elif kind == "sh":
            run_shell(code)
        for command, shown in (
            re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.MULTILINE) if kind == "console" else ()
        ):
            output = run_shell(command)
            assert re.fullmatch(re.escape(shown).replace(re.escape("...\n"), r"(?:.*\n)*?"), output), output

"""Installed away from the checkout, with nothing but its declared dependencies."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual import blocks
from support import ROOT, SAMPLES

pytestmark = pytest.mark.services
CHAIN = f"""
conformal calibrate {SAMPLES}/diamonds_calibration.parquet -o t.json
conformal predict {SAMPLES}/diamonds_test.parquet -t t.json | conformal report -t t.json
"""


def sh(script):
    result = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_readmes_install_a_wheel_and_a_git_url_all_run_the_chain():
    unwanted = shutil.ignore_patterns(".*", "build", "__pycache__")
    shutil.copytree(ROOT, "clone", ignore=unwanted)
    (install,) = [code for _, code in blocks(ROOT / "README.md", marker="install")]
    install = install.replace("python3", sys.executable)
    outputs = [sh(f"cd clone\n{install}\ncd ..\n{CHAIN}")]
    sh("cd clone; git init -q; git add -- . ':!.venv'; git -c user.name=t -c user.email=t@t.invalid commit -qm all")
    sh("clone/.venv/bin/pip wheel -q --no-deps -w wheels ./clone")
    for source in ("wheels/*.whl", f"git+{Path('clone').resolve().as_uri()}"):
        outputs.append(sh(f". clone/.venv/bin/activate; pip install -q --force-reinstall --no-deps {source}\n{CHAIN}"))
    assert all("Coverage" in output and output.endswith(outputs[-1]) for output in outputs)
    (package,) = Path("clone/.venv").glob("lib/*/site-packages/conformal_cli")
    assert (package / "py.typed").exists()
    assert (package / "render" / "page.html").exists()

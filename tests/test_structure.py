"""What keeps the design as docs/architecture.md describes it."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from functools import reduce
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, read_json

from conformal_cli.core.conformal import Scoring
from conformal_cli.core.limits import CellGrid, Limits
from conformal_cli.core.membership import Ragged
from conformal_cli.core.rows import Rows
from conformal_cli.kinds.forecasts.past import Placed
from conformal_cli.kinds.kind import Comparable, Kind
from conformal_cli.kinds.measure import Measure
from conformal_cli.kinds.predictor import Outputs, Predictor, SplitPredictor
from conformal_cli.kinds.reader import Reader
from conformal_cli.kinds.table import MODULES, kind_named, method_names, short_name
from conformal_cli.layout import Layout
from conformal_cli.monitor.trackers import Adapts

PACKAGE = ROOT / "conformal_cli"
TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
}
KINDS = {task: kind_named(task) for task in MODULES}
NAMES = {*KINDS, *method_names(), *(name for kind in KINDS.values() for name in kind.methods)}
# These are also plain words: a key of a file or report, a column of `predict`, or what `inspect` was given.
ALSO_WORDS = {"scores", "recall", "precision", "hit", "learned", "ordinal", "outlier"}


def is_of_a_kind(name):
    return any(f"{name}.".startswith(f"conformal_cli.kinds.{short_name(task)}.") for task in MODULES)


SHARED = {name.removeprefix("conformal_cli."): tree for name, tree in TREES.items() if not is_of_a_kind(name)}


# No behaviour is inherited

# Values, whose methods only take them apart or copy them.
DATA_TYPES = (Layout, Rows, Limits, CellGrid, Ragged, Placed)


def inherited_methods(cls):
    """Fields, properties and constructors do not count."""
    for base in cls.__mro__[1:]:
        if base.__module__.startswith("conformal_cli") and not issubclass(base, DATA_TYPES):
            members = vars(base).items()
            names = [name for name, member in members if inspect.isfunction(member) and not name.startswith("__")]
            yield from (f"{cls.__name__} has {base.__name__}.{name}" for name in names)


def test_an_inherited_method_is_noticed():
    class Special(SplitPredictor):
        pass

    assert "Special has SplitPredictor.predict" in inherited_methods(Special)


def test_no_class_of_the_kinds_inherits_behaviour():
    modules = [import_module(name) for name in TREES if name.startswith("conformal_cli.kinds")]
    classes = [
        cls
        for module in modules
        for _, cls in inspect.getmembers(module, inspect.isclass)
        if cls.__module__ == module.__name__ and not is_protocol(cls)
    ]
    assert SplitPredictor in classes
    assert [found for cls in classes for found in inherited_methods(cls)] == []


def is_protocol(cls):
    return any(base.__name__ == "Protocol" for base in cls.__bases__)


# Shared code names no kind

# They choose the kind where no threshold names it.
CHOOSERS = {"commands.planning", "reporting.plan", "kinds.binding"}


def imports_of(tree):
    """Those inside functions and those only for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def comparisons_of_names(tree):
    """The lines that compare or look up a task or method, or that spell the name of one."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in NAMES - ALSO_WORDS:
            yield node.lineno
        operands = []
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            operands = [node.subject]
        if any(getattr(operand, "attr", getattr(operand, "id", None)) in ("task", "method") for operand in operands):
            yield node.lineno


@pytest.mark.parametrize("line", ['x == "cqr"', "recipe.task in known", '{"risk": 1}[x]', "method != other"])
def test_a_comparison_of_names_is_noticed(line):
    assert list(comparisons_of_names(ast.parse(line)))


def test_shared_code_compares_no_name_of_a_kind_or_method():
    """`queries` has the kinds' methods once more, as SQL."""
    outside = {name: tree for name, tree in SHARED.items() if not name.startswith(("kinds", "queries", *CHOOSERS))}
    assert [f"{name}:{line}" for name, tree in outside.items() for line in comparisons_of_names(tree)] == []


# Each has a feature that only some kinds have. A new kind needs none of them, and the list should only get shorter.
SERVE_SOME_KINDS = {
    *("queries.forecasts", "queries.intervals", "queries.outliers", "queries.risk", "queries.sets"),
    *("commands.compare", "commands.session"),
    *("job.alarms", "job.intake", "monitor.outcomes", "render.report", "threshold.arrays"),
}


def test_other_shared_code_reaches_the_kinds_only_through_the_table():
    importers = {name for name, tree in SHARED.items() if any(map(is_of_a_kind, imports_of(tree)))}
    assert importers - CHOOSERS - SERVE_SOME_KINDS == set()


# The interfaces stay small


@pytest.mark.parametrize(
    ("protocol", "most"),
    [(Scoring, 5), (Reader, 5), (Predictor, 5), (Outputs, 2), (Measure, 5), (Comparable, 9), (Adapts, 2)],
)
def test_an_interface_gains_no_member(protocol, most):
    members = {name for name in (*vars(protocol), *inspect.get_annotations(protocol)) if not name.startswith("_")}
    assert 0 < len(members) <= most, members


@pytest.mark.parametrize(("record", "most"), [(Kind, 21), (Layout, 11), (Rows, 12)])
def test_what_all_kinds_share_gains_no_field(record, most):
    assert len(fields(record)) <= most


# Imports


def test_no_files_import_each_other_in_a_circle():
    def module_of(name):
        return name if name in TREES else name.rpartition(".")[0]

    graph = {name: {*map(module_of, imports_of(tree))} & TREES.keys() for name, tree in TREES.items()}
    assert set(TopologicalSorter(graph).static_order()) == TREES.keys()


def test_nothing_private_is_imported():
    names = {name for tree in TREES.values() for name in imports_of(tree)}
    parts = {part for name in names for part in name.split(".")}
    assert {part for part in parts if part.startswith("_") and not part.endswith("__")} == set()


# The table


def test_every_method_names_its_paper():
    assert all("(20" in method.paper for kind in KINDS.values() for method in kind.methods.values())


def test_each_kind_is_listed_under_its_own_name():
    assert [kind.name for kind in KINDS.values()] == list(KINDS)


def test_a_new_kind_is_one_module_and_one_line_in_the_table():
    shutil.copytree(PACKAGE, "conformal_cli")
    shutil.copy(ROOT / "tests" / "toy_kind.py", "conformal_cli/kinds/counts.py")
    table = Path("conformal_cli/kinds/table.py")
    table.write_text(table.read_text().replace("_OFFERED = {", '_OFFERED = {"count_bound": "counts",'))
    random = np.random.default_rng(0)
    for name in ("old.csv", "new.csv"):
        rates = random.choice([20.0, 900.0], 3000)
        pd.DataFrame({"shop": rates > 100, "pred": rates, "y": random.poisson(rates)}).to_csv(name, index=False)
    # A process of its own, which finds the copy in this folder first.
    code = """
import json
from conformal_cli import calibrate, predict, report
calibrate("old.csv", method="count", by="shop", output="t.json")
predict("new.csv", "t.json", output="bounds.csv")
json.dump([report(name, "t.json", check=True).to_dict() for name in ("bounds.csv", "new.csv")], open("r.json", "w"))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    old, new = pd.read_csv("old.csv"), pd.read_csv("bounds.csv")
    for shop, counts in old.groupby("shop").y:
        rank = -(-9 * (len(counts) + 1) // 10)
        assert set(new.at_most[new.shop == shop]) == {sorted(counts)[rank - 1]}
    for report in read_json("r.json"):
        assert report["levels"][0]["overall"]["covered"] == (new.y <= new.at_most).sum()
        assert (report["check"]["applies"], report["failures"]) == (True, [])


# The page


def test_all_that_the_architecture_page_names_exists():
    """The page names code as `file.py`: `function`, `Class.method`."""
    page = re.sub(r"(?s)```.*?```", "", (ROOT / "docs" / "architecture.md").read_text())
    named = re.findall(r"`([\w/]+\.py)`(?:: ((?:`[\w.]+`(?:, )?)+))?", page)
    assert len(named) > 30
    for file, names in named:
        if file.startswith("tests/"):
            assert (ROOT / file).exists(), file
            continue
        module = import_module("conformal_cli." + file.removesuffix(".py").replace("/", "."))
        for name in re.findall(r"[\w.]+", names):
            assert reduce(getattr, name.split("."), module).__module__ == module.__name__, name
    packages = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|(.*?)\|", section(page, "Packages"))))
    assert set(packages) - {path.stem for path in PACKAGE.iterdir()} == set()
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - set(packages) == set()
    for target in re.findall(r"`make ([\w-]+)", page):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


def section(page, title):
    return page.split(f"\n## {title}\n")[1].split("\n## ")[0]

"""Rules about the source that keep the design as docs/architecture.md describes it."""

import ast
from graphlib import TopologicalSorter

import pytest
from support import ROOT

from conformal_cli.kinds.intervals.scoring import IntervalMethod
from conformal_cli.kinds.kind import Kind
from conformal_cli.kinds.risk.scoring import RiskMethod
from conformal_cli.kinds.sets.methods import SetMethod
from conformal_cli.kinds.table import MODULES, kind_named, method_names

PACKAGE = ROOT / "conformal_cli"
TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
}
KINDS = {task: kind_named(task) for task in MODULES}
NAMES = {*KINDS, *method_names(), *(name for kind in KINDS.values() for name in kind.methods)}
# These are also plain words: a key of a file or report, a column of `predict`, or what `inspect` was given.
ALSO_WORDS = {"scores", "recall", "precision", "hit", "learned", "ordinal", "outlier"}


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


def test_nothing_outside_the_tasks_compares_the_name_of_a_task_or_method():
    outside = {name: tree for name, tree in TREES.items() if not name.startswith("conformal_cli.kinds")}
    assert [f"{name}:{line}" for name, tree in outside.items() for line in comparisons_of_names(tree)] == []


def test_no_files_import_each_other_in_a_circle():
    def module_of(name):
        return name if name in TREES else name.rpartition(".")[0]

    graph = {name: {*map(module_of, imports_of(tree))} & TREES.keys() for name, tree in TREES.items()}
    assert set(TopologicalSorter(graph).static_order()) == TREES.keys()


def test_nothing_private_is_imported():
    names = {name for tree in TREES.values() for name in imports_of(tree)}
    parts = {part for name in names for part in name.split(".")}
    assert {part for part in parts if part.startswith("_") and not part.endswith("__")} == set()


@pytest.mark.parametrize("method", [SetMethod, IntervalMethod, RiskMethod])
def test_a_method_without_its_formula_cannot_be_listed(method):
    with pytest.raises(TypeError, match="missing"):
        method("new", "listed, but never written", paper="none")


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_kind_takes_only_methods_of_its_own(kind):
    own_type = type(kind.methods[kind.default_method])
    others = (method for other in KINDS.values() for method in other.methods.values())
    other = next(method for method in others if type(method) is not own_type)
    with pytest.raises(TypeError, match="is not a method of"):
        Kind(**vars(kind) | {"methods": kind.methods | {"other": other}})


def test_every_method_names_its_paper():
    assert all("(20" in method.paper for kind in KINDS.values() for method in kind.methods.values())


def test_each_kind_is_listed_under_its_own_name():
    assert [kind.name for kind in KINDS.values()] == list(KINDS)

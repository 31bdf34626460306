"""Sets as a table."""

from conformal_cli.columns.find_classes import locate_classes
from conformal_cli.columns.finder import Finder
from conformal_cli.kinds.columns import TaskColumns
from conformal_cli.layout import Layout


class SetColumns(TaskColumns):
    truth = "class"

    def locate(self, finder: Finder, layout: Layout) -> Layout:
        return locate_classes(finder, layout, self.recipe.classes or [], layout.taken)

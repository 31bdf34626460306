"""Sets as a table."""

import numpy as np

from conformal_cli.columns.find_classes import locate_classes
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.rows import RowReader
from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import Rows
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.columns import Misses, TaskColumns
from conformal_cli.kinds.level_columns import SET, LevelColumns, find_levels
from conformal_cli.layout import Layout
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.keys import Categories, Vocabulary, category_keys


class SetColumns(TaskColumns):
    truth = "class"

    def locate(self, finder: Finder, layout: Layout) -> Layout:
        return locate_classes(finder, layout, self.recipe.classes or [], layout.taken)

    def usable_flags(self, threshold: Calibration) -> set[str]:
        flags = super().usable_flags(threshold)
        return flags if threshold.columns.partial else flags - {"partial"}

    def written(self, finder: Finder) -> list[LevelColumns]:
        return find_levels(finder, (SET,))

    def misses(self, chunk: Chunk, reader: RowReader, rows: Rows, level: LevelColumns) -> Misses:
        sets, members = level.sets(chunk, reader)
        missed = ~labels_held(sets, members, reader.label_names(chunk))

        def result_keys() -> Array:
            keys = np.zeros(len(missed), np.uint64)
            np.add.at(keys, sets.rows, category_keys(members))
            return keys

        return Misses({None: missed}, result_keys, sets.sizes)


def labels_held(sets: Sets, members: Categories, labels: Categories) -> Array:
    """Whether each row's set holds its label. The sets' members are codes into `members.keys`."""
    vocabulary = Vocabulary()
    member_codes = vocabulary.add(members.keys)
    spelt_twice = len(vocabulary.keys) < len(member_codes)
    if spelt_twice:
        sets = Sets(sets.sizes, member_codes.take(sets.members))
    return sets.hold(labels.places_in(vocabulary.keys))

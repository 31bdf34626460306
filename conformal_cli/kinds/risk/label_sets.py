"""Judging multi-label rows, whose truth is a set too."""

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.membership import Sets
from conformal_cli.core.rows import ItemRows
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.items import item_counts, item_outcome
from conformal_cli.kinds.risk.reader import ItemReader
from conformal_cli.kinds.sums import Sums
from conformal_cli.values.arrays import nulls
from conformal_cli.values.keys import Categories, Vocabulary


def judge_label_sets(
    reader: ItemReader, chunk: Chunk, rows: ItemRows, sets: Sets, members: Categories
) -> tuple[Sums, Array]:
    """The sums of each label, and the counts of each row as `item_outcome` takes them."""
    vocabulary, label = Vocabulary(), reader.layout.label
    vocabulary.add(reader.label_reader.keys)
    labelled = rows.labelled if rows.has_labels else np.zeros(rows.count, bool)
    if label is not None:
        sizes, names = reader.label_reader.label_sets(chunk, label)
        truth = Sets(sizes, vocabulary.add(names.keys)[names.codes])
        labelled = ~nulls(chunk.batch.column(label))
    else:
        truth = Sets.of_marks(rows.marks if rows.has_labels else np.zeros((1, rows.count), bool))
    kept = vocabulary.add(members.keys)[sets.members]
    width = max(len(vocabulary.keys), 1)
    # One entry for each item that is true or kept, or both; the rest add to no figure but the share kept.
    entries = np.concatenate([np.unique(truth.rows * width + truth.members) * 2, (sets.rows * width + kept) * 2 + 1])
    entries.sort()
    first = np.append(True, entries[1:] >> 1 != entries[:-1] >> 1)[: len(entries)]
    positive, is_kept = entries[first] & 1 == 0, entries[np.roll(first, -1)] & 1 == 1
    row, item = np.divmod(entries[first] >> 1, width)
    each = item_counts(~labelled[row], positive, is_kept)
    by_label = item_outcome(each).summed(Categories(item, vocabulary.keys))
    per_row = [np.bincount(row, flags, rows.count).astype(np.int64) for flags in each[2:]]
    return by_label, np.stack([np.full(rows.count, len(reader.classes)), ~labelled, *per_row])

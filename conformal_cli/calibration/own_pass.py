"""`calibrate` for a kind that makes its own pass over the input."""

from dataclasses import replace

from conformal_cli.calibration.planning import Plan
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.own_pass import OwnPass, Watch
from conformal_cli.kinds.steps.checking import check_calibration, sample_of
from conformal_cli.kinds.steps.models import count_models
from conformal_cli.kinds.steps.provenance import provenance
from conformal_cli.kinds.steps.tuning import draw_sample, learned_bins
from conformal_cli.kinds.table import kind_of, task_of
from conformal_cli.options import CalibrateOptions
from conformal_cli.schema.calibration import Recipe
from conformal_cli.schema.document import FORMAT_VERSION
from conformal_cli.threshold import Threshold


def by_own_pass(plan: Plan, options: CalibrateOptions, run: Run, model: str | None) -> Threshold:
    source, recipe = plan.finder.source, plan.recipe
    if plan.bins:
        # Edges follow the column alone, so no row need be set aside for them.
        reader = replace(plan.reader(keyed=True), layout=recipe.columns.with_key(()), labels="optional")
        size = task_of(recipe).most_tuning_rows
        sample = draw_sample(source, reader, recipe.seed, 1.0, size, run.preliminary())
        recipe = learned_bins(recipe, plan.bins, sample.rows)

    samples: dict[int, Rows] = {}

    def see(chunk: Chunk, rows: Rows) -> None:
        samples[chunk.start] = sample_of(rows, chunk)
        if model is not None:
            count_models(chunk, model, rows.labelled)

    watch = Watch(() if model is None else (model,), see)
    own_pass = kind_of(recipe).own_pass
    assert own_pass is not None
    settled = own_pass(OwnPass(source, task_of(recipe), plan.reader(), options.alpha, watch), run)
    check_calibration(source.name, recipe, [samples[start] for start in sorted(samples)], run)
    fields = {name: getattr(recipe, name) for name in Recipe.__struct_fields__} | settled
    origin = provenance(plan.finder, recipe.columns, run.tally).changed(first_rows=None, digests={})
    return Threshold(format_version=FORMAT_VERSION, guarantee="", provenance=origin, **fields)

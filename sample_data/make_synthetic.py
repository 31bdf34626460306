"""Writes the synthetic_* files beside this script. No model or person produced their values."""

from pathlib import Path

import numpy as np
import pandas as pd

TAGS = ["billing", "bug", "feature", "login", "refund", "shipping"]


def chance(log_odds):
    return 1 / (1 + np.exp(-log_odds))


def tags(rng, rows=1200):
    probs = chance(rng.normal(-2, 2.8, (rows, len(TAGS))))
    truth = rng.random(probs.shape) < probs
    columns = {f"y_{tag}": truth[:, place].astype(int) for place, tag in enumerate(TAGS)}
    columns |= {f"p_{tag}": probs[:, place].round(4) for place, tag in enumerate(TAGS)}
    return pd.DataFrame({"id": np.arange(rows), **columns})


def pixels(rng, images=300, side=8):
    x, y = np.tile(np.divmod(np.arange(side * side), side), images)
    image = np.repeat(np.arange(images), side * side)
    centre, radius, contrast = rng.uniform(2, 6, (2, images)), rng.uniform(1, 3, images), rng.uniform(1, 4, images)
    inside = np.hypot(x - centre[0, image], y - centre[1, image]) < radius[image]
    score = chance((2 * inside - 1) * contrast[image] + rng.normal(0, 1.2, len(image)))
    return pd.DataFrame({"image": image, "x": x, "row": y, "label": inside.astype(int), "p": score.round(3)})


def claims(rng, answers=600):
    answer = np.repeat(np.arange(answers), rng.integers(2, 9, answers))
    confidence = chance(rng.normal(2.5, 1.2, answers)[answer] + rng.normal(0, 1.8, len(answer)))
    true = rng.random(len(answer)) < confidence
    columns = {"answer": answer, "label": true.astype(int), "confidence": confidence.round(4)}
    return pd.DataFrame({"id": np.arange(len(answer)), **columns})


if __name__ == "__main__":
    folder, rng = Path(__file__).parent, np.random.default_rng(0)
    tags(rng).to_csv(folder / "synthetic_tags.csv", index=False)
    pixels(rng).to_parquet(folder / "synthetic_pixels.parquet", index=False)
    claims(rng).to_csv(folder / "synthetic_claims.csv", index=False)

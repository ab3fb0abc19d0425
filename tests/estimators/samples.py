"""Seeded tables for the estimators' tests."""

import numpy as np
import pandas as pd


def blobs(rows, seed=0, classes=3, spread=1.5):
    """Overlapping Gaussian classes in three columns."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return rng.normal(size=(rows, 3)) + spread * np.eye(3)[y], y


def mixed(rows, seed=0):
    """A frame with every kind of column, a twentieth of its cells missing, and text labels."""
    numbers, y = blobs(rows, seed, spread=2.5)
    rng = np.random.default_rng(seed + 100)
    frame = pd.DataFrame(
        {
            "height": 170 + 10 * numbers[:, 0],
            "side": np.where(numbers[:, 1] > 1, "north", "south"),
            "member": pd.array(numbers[:, 2] > 1, dtype="boolean"),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D"),
            "grade": pd.Categorical(rng.choice([10, 20, 30], rows)),
        }
    )
    labels = pd.Series(np.array(["keep", "lose", "win"])[y], name="outcome")
    return frame.mask(rng.random(frame.shape) < 0.05), labels

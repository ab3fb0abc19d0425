"""The benchmark tables, read from a data folder that holds ``tables/*.csv``."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

THESIS = ("authent", "diabetes", "gesture", "robot", "texture")
BENCHMARK = (
    *THESIS,
    *("cmc", "german", "vehicle", "vowel", "wdbc", "segment", "winequality_red", "winequality_white"),
    *("miceprotein", "kr-vs-kp", "phishing"),
)
EXTRA = ("electricity", "jungle", "dna", "splice", "dresses")

# Identifiers, and columns that give the class away.
_DROPPED = {"miceprotein": ["MouseID", "Genotype", "Treatment", "Behavior"], "splice": ["Instance_name"]}


def load(folder: str | Path, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table's features, with text columns as pandas categories, and its labels as text."""
    layout = {"sep": " ", "header": None} if name == "german" else {}
    table = pd.read_csv(
        Path(folder) / "tables" / f"{name}.csv", na_values="?", keep_default_na=False, **layout
    )
    table = table.rename(columns=lambda column: str(column).strip("'")).drop(columns=_DROPPED.get(name, []))
    for column in table.select_dtypes(exclude="number"):
        table[column] = table[column].str.strip("'").astype("category")
    return table.iloc[:, :-1], table.iloc[:, -1].astype(str).to_numpy(dtype=str)


def as_codes(X: pd.DataFrame) -> np.ndarray:
    """Return a float matrix with categories as integer codes, for models that take only numbers."""
    codes = {name: X[name].cat.codes.where(X[name].notna()) for name in X.select_dtypes("category")}
    return X.assign(**codes).to_numpy(dtype=float)


def split(y: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and test rows of a stratified 70/30 split."""
    train, test = train_test_split(np.arange(len(y)), test_size=0.3, stratify=y, random_state=seed)
    return train, test


def knock_out(X: pd.DataFrame, share: float, seed: int) -> pd.DataFrame:
    """Return a copy in which each cell is missing with probability ``share``."""
    return X.mask(np.random.default_rng(seed).random(X.shape) < share)

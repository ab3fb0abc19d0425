"""Imputation on far rows, on pixels, and into columns of every form."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

import credalpc as cp


def test_a_conditional_is_right_or_refused_however_far_its_evidence():
    circuit = cp.Circuit(cp.Product([cp.Gaussian("x", 0, 1), cp.Gaussian("y", 100, 1)]))
    mean = {"y": cp.Moment(1)}
    found = circuit.expectation(mean, given=pd.DataFrame({"x": [1e5, 3e8, 1e9, 1e200]}))
    np.testing.assert_allclose(found, [100, np.nan, np.nan, np.nan], rtol=1e-12)
    with pytest.raises(cp.DataError, match="too far"):
        circuit.expectation(mean, given={"x": 3e8})


@pytest.mark.parametrize("structure", [cp.LearnSPN(), cp.GaussianMixture(3)], ids=repr)
def test_a_far_row_is_completed_rightly_or_refused(structure):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=300), 1e9 + rng.normal(size=(300, 9))])
    model = cp.CircuitDensity(structure, random_state=0).fit(X)
    assert abs(model.impute([[3e4] + [np.nan] * 9])[0, 1:] - 1e9).max() < 3e4
    for method in ("mean", "most_probable", "sample"):
        with pytest.raises(cp.DataError, match="row 1 is too far"):
            model.impute([X[0], [999_999_999] + [np.nan] * 9], method)


@pytest.mark.parametrize(("x", "unit"), [(500, "ns"), (3e5, "ns"), (3e5, "s")])
def test_a_date_never_wraps_around(x, unit):
    years = np.random.default_rng(0).normal(size=(100, 2)) @ [[1, 1], [0, 0.5]]
    X = pd.DataFrame({"x": years[:, 0], "at": pd.to_datetime(1e9 + 4e7 * years[:, 1], unit="s")})
    row = pd.DataFrame({"x": [x], "at": np.array(["NaT"], f"datetime64[{unit}]")})
    with pytest.raises(cp.DataError, match="far from the training rows"):
        cp.CircuitDensity(cp.GaussianMixture(1)).fit(X).impute(row)


@pytest.mark.parametrize("hidden", [1, 12])
def test_a_pixel_gets_its_mean_level(hidden):
    images = np.random.default_rng(0).choice([0.0, 8.0], size=(400, 4, 4))
    model = cp.CircuitDensity(cp.QuadTree(units=1), random_state=0).fit(images)
    images.reshape(400, -1)[:, :hidden] = np.nan
    assert set(model.impute(images[:3]).reshape(3, -1)[:, :hidden].ravel()) == {4}


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, list])
@pytest.mark.parametrize(
    "form",
    [
        lambda day: day.date().isoformat(),
        lambda day: day.isoformat(" "),
        lambda day: day.replace(tzinfo=dt.UTC).isoformat(),
        lambda day: day.date(),
        lambda day: day.replace(tzinfo=dt.UTC).astimezone(ZoneInfo("Asia/Tokyo")),
        lambda day: dt.timedelta(seconds=day.day),
    ],
)
def test_a_filled_date_or_duration_looks_like_the_others(convert, form):
    cells = [form(dt.datetime(2024, 1, day)) for day in range(1, 30)]
    rows = [{"x": 1.5, "at": cell} for cell in cells]
    model = cp.CircuitDensity(cp.NaiveBayes()).fit(convert(rows))
    filled = model.impute(convert([rows[0], {"x": 1.5, "at": None}]))
    assert (filled[1]["at"] if convert is list else filled["at"][1]) == cells[14]


def test_a_users_own_structure_imputes_after_loading(tmp_path):
    class Mine(cp.NaiveBayes):
        pass

    cp.CircuitDensity(Mine()).fit([[1.5], [2.5], [3.5]]).save(tmp_path / "model")
    assert cp.load(tmp_path / "model").impute([[np.nan]]) == pytest.approx(2.5)

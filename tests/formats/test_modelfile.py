import contextlib
import copy
import datetime
import decimal
import itertools
import json
import pickle
import uuid

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import credalpc as cp
from credalpc.formats import modelfile
from credalpc.formats.modelfile import read_container, read_model, write_container, write_model

ROWS = np.array([[0, 0.5, 1, 0.5], [1, -2, 3, 1.5], [np.nan, 1, np.nan, np.nan]])
FORGERIES = 100


def circuit():
    """Every plain family, a shared node, and blocks of two units."""
    rest = cp.Product([cp.Poisson("n", 2.0), cp.Histogram("h", [0, 1, 2], [0.25, 0.75])])
    pairs = cp.Outer(cp.Categorical("c", [[0.2, 0.8], [0.6, 0.4]]), cp.Gaussian("x", [0, 1], [1, 2]))
    first = cp.Product([cp.Sum([pairs], [0.1, 0.2, 0.3, 0.4], count=9, name="pairs"), rest])
    second = cp.Product([cp.Indicator("c", 1), cp.Gaussian("x", 3, 1, count=4), rest])
    return cp.Circuit(cp.Sum([first, second], [1 / 3, 2 / 3]), ["c", "x", "n", "h"])


@pytest.fixture
def path(tmp_path):
    circuit().save(tmp_path / "model")
    return tmp_path / "model"


def test_saving_changes_nothing(path):
    loaded = cp.load(path)
    assert type(loaded) is cp.Circuit
    np.testing.assert_array_equal(loaded.log_likelihood(ROWS), circuit().log_likelihood(ROWS))
    loaded.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_a_credal_circuit_keeps_its_sets(path):
    credal = circuit().credal(cp.Contamination(0.1), leaves=True)
    credal.save(path)
    loaded, expected = cp.load(path).log_likelihood(ROWS), credal.log_likelihood(ROWS)
    np.testing.assert_array_equal([loaded.lower, loaded.upper], [expected.lower, expected.upper])


def test_categories_keep_their_types(path):
    categories = (
        "007",
        "7",
        "7.0",
        "True",
        7,
        7.5,
        True,
        "",
        "\udc80é",
        (1, "a"),
        datetime.date(2020, 2, 29),
    )
    cp.Circuit(cp.Categorical("c", np.full(11, 1 / 11), categories)).save(path)
    assert repr(cp.load(path).layout.variables[0].categories) == repr(categories)


@pytest.mark.parametrize(
    "value",
    [
        [None, 10**30, -0.0, 5e-324, float("inf"), float("nan"), b"\0\xff"],
        {("a", 1): 2.0, 3: {"$": "not a tag"}},
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
        [datetime.time(1, 2), datetime.timedelta(-1, 2, 3), decimal.Decimal("1.10"), uuid.UUID(int=5)],
        [np.datetime64("2020-01-02T03:04:05.000000006"), np.timedelta64(3, "D")],
        pd.Timestamp("2020-07-01 00:00:00.000000001", tz="Europe/Paris"),
        [pd.Timedelta(1), pd.Interval(0.5, 2.0, "left"), pd.Period("2020Q3")],
        np.array(["a", "007"]),
        np.array([[1, 2]], dtype=np.uint8),
        np.array([2**64 - 1], dtype=np.uint64),
        np.array([1, "1", None, datetime.date(2020, 1, 1)], dtype=object),
        np.array(["2020-01-02", "NaT"], dtype="datetime64[s]"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_header_values_come_back_as_they_were(path, value):
    write_model(path, "test", {}, {"value": value}, {})
    assert repr(read_model(path).header["value"]) == repr(value)


def test_arrays_of_any_layout_come_back(path):
    grid = np.arange(12.0).reshape(3, 4)
    arrays = {"a/b": grid.T, "step": grid[:, ::2], "none": np.empty((0, 3), np.int32), "flag": np.array(True)}
    write_model(path, "test", {"one": circuit().layout, "two": circuit().layout}, {}, arrays)
    file = read_model(path)
    assert list(file.layouts) == ["one", "two"]
    for name, array in arrays.items():
        np.testing.assert_array_equal(file.arrays[name], array, strict=True)


@pytest.mark.parametrize(("header", "arrays"), [({"a": object()}, {}), ({}, {"a": np.array(["text"])})])
def test_what_cannot_be_written_leaves_the_old_file(path, header, arrays):
    before = path.read_bytes()
    with pytest.raises(cp.ModelFileError, match="cannot hold"):
        write_model(path, "test", {}, header, arrays)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "contents",
    [b"", b"a,b\n1,2\n" * 9, pickle.dumps([1]), safetensors.numpy.save({"w": np.zeros(3)})],
    ids=len,
)
def test_other_files_are_refused(path, contents):
    path.write_bytes(contents)
    with pytest.raises(cp.ModelFileError, match="not a credalpc model"):
        cp.load(path)


def test_an_absent_file_is_the_usual_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        cp.load(tmp_path / "absent")


def test_a_newer_format_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(modelfile, "VERSION", modelfile.VERSION + 1)
        circuit().save(path)
    with pytest.raises(cp.ModelFileError, match="upgrade credalpc"):
        cp.load(path)


def test_an_unknown_kind_is_refused(path):
    write_model(path, "regressor", {}, {}, {})
    with pytest.raises(cp.ModelFileError, match="regressor"):
        cp.load(path)


def test_truncated_extended_and_altered_files_are_refused(path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    damaged = [whole[:size] for size in range(0, len(whole), 13)] + [whole + b"\0"]
    for position in rng.choice(len(whole), 600, replace=False):
        damaged.append(bytearray(whole))
        damaged[-1][position] ^= 1 << int(rng.integers(8))
    for number, contents in enumerate(damaged):
        path.with_name(str(number)).write_bytes(contents)
        with pytest.raises(cp.ModelFileError):
            cp.load(path.with_name(str(number)))


def forged_arrays(contents, tensors, rng):
    name = rng.choice(sorted(name for name in tensors if tensors[name].size))
    array = tensors[name].copy()
    odd = [-1, 0, 1, 2, 3, 5, 2**31 - 1] + (
        [np.nan, np.inf, 1e-320, 1e308] if array.dtype.kind == "f" else []
    )
    if rng.random() < 0.8:
        array.flat[rng.integers(array.size)] = rng.choice(odd)
    else:
        shapes = [
            array[:-1],
            np.tile(array, 2),
            array[None],
            array[::-1],
            array.astype(np.float32),
            array[:0],
        ]
        array = shapes[rng.integers(len(shapes))]
    return contents, {**tensors, name: array}


def forged_header(contents, tensors, rng):
    contents, places = copy.deepcopy(contents), []
    holders = [contents]
    for holder in holders:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                holders.append(holder[key])
    holder, key = places[rng.integers(len(places))]
    odd = [
        None,
        -1,
        0,
        2,
        0.5,
        10**30,
        True,
        "",
        "x",
        "Poisson",
        "date",
        [],
        [[0]],
        {},
        {"$": ["float", "nan"]},
    ]
    if rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = odd[rng.integers(len(odd))]
    return contents, tensors


def loaded_forgeries(path, forge, count):
    """Yield whatever loads among files that are wrong under a right checksum."""
    original, rng = read_container(path), np.random.default_rng(0)
    for _ in range(count):
        write_container(path, *forge(*original, rng))
        try:
            yield cp.load(path)
        except cp.ModelFileError:
            continue


@pytest.fixture
def no_sync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("forge", [forged_arrays, forged_header])
def test_a_forged_circuit_is_refused_or_valid(path, forge, no_sync):
    sets = cp.Sum([circuit().layout.nodes()[-1]] * 2, cp.Intervals([0.2, 0.3], [0.7, 0.8]))
    cp.CredalCircuit(sets, ["c", "x", "n", "h"]).save(path)
    loaded = 0
    for model in loaded_forgeries(path, forge, 500):
        first = model.layout.variables[0].categories
        rows = [[value, *rest] for value, rest in itertools.product(first, ROWS[:, 1:].tolist())]
        total = model.log_likelihood(np.full((1, 4), np.nan))
        assert np.exp(getattr(total, "upper", total)) == pytest.approx(1)
        if all(variable.kind != "date" for variable in model.layout.variables):
            scores = model.log_likelihood(rows)
            assert (getattr(scores, "upper", scores) < np.inf).all()
        loaded += 1
    assert 0 < loaded < 500


def table():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(60, 2))
    X = pd.DataFrame({"a": numbers[:, 0], "b": numbers[:, 1], "c": rng.choice(list("xyz"), 60)})
    return X, np.where(numbers.sum(axis=1) > 0, "up", "down")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("forge", [forged_arrays, forged_header])
@pytest.mark.parametrize(
    "structure",
    [
        cp.PerClass(cp.LearnSPN()),
        cp.Forest(n_trees=2),
        cp.KernelForest(cp.Forest(n_trees=2)),
        cp.GaussianMixture(components=2),
    ],
    ids=repr,
)
def test_a_forged_classifier_is_refused_or_answers_sensibly(path, structure, forge, no_sync):
    X, y = table()
    cp.CredalClassifier(structure, epsilon=0.1, random_state=0).fit(X, y).save(path)
    rows = X[:6].mask(np.eye(6, 3, dtype=bool))
    for model in loaded_forgeries(path, forge, FORGERIES):
        try:
            decisions = model.decide(rows)
        except cp.DataError:
            # The forged model is valid, but for other columns.
            continue
        figures = decisions[["probability", "lower", "upper", "robustness"]].to_numpy()
        assert ((figures >= 0) & (figures <= 1)).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("forge", [forged_arrays, forged_header])
def test_a_forged_density_is_refused_or_answers_sensibly(path, forge, no_sync):
    X, _ = table()
    cp.CircuitDensity(cp.LearnSPN(), random_state=0).fit(X).save(path)
    for model in loaded_forgeries(path, forge, 4 * FORGERIES):
        assert len(model.set_params(n_jobs=1).sample(3, random_state=0)) == 3
        with contextlib.suppress(cp.DataError):  # The forged model may be valid, but for other columns.
            assert (model.score_samples(X[:6]) < np.inf).all()


def test_the_header_is_plain_json(path):
    with safetensors.safe_open(path, framework="numpy") as file:
        entry = json.loads(file.metadata()["credalpc"])
    assert (entry["version"], entry["contents"]["kind"]) == (1, "circuit")

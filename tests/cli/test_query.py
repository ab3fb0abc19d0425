import datetime
import json
import random

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm, poisson

import credalpc as cp
from credalpc.cli.factors import Resolver
from credalpc.cli.syntax import QueryError, parse_query
from credalpc.data.variables import Variable

CITIES = ["Paris", "New York", "<none>"]


def weather(weights=(0.7, 0.3)):
    def day(rain, mean, city, size, rate):
        return cp.Product(
            [
                cp.Categorical("rain", [1 - rain, rain], categories=["no", "yes"]),
                cp.Gaussian("temp", mean, 4),
                cp.Categorical("home city", city, categories=CITIES),
                cp.Categorical("size", size, categories=[1, 2, 5]),
                cp.Poisson("calls", rate),
            ]
        )

    days = [day(0.2, 12, [0.5, 0.3, 0.2], [0.2, 0.3, 0.5], 2), day(0.9, 5, [0.1, 0.1, 0.8], [1, 0, 0], 4)]
    return cp.Sum(days, weights)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("query") / "weather.model"
    cp.Circuit(weather()).save(path)
    return path


def mixed(first, second):
    return 0.7 * first + 0.3 * second


WARM = [norm(mean, 4).cdf(15) - norm(mean, 4).cdf(10) for mean in (12, 5)]
AT_NINE = [norm(mean, 4).pdf(9.5) for mean in (12, 5)]
RAIN_IF_WARM = mixed(0.2 * WARM[0], 0.9 * WARM[1]) / mixed(*WARM)
ANSWERS = {
    "P(rain = yes)": mixed(0.2, 0.9),
    "p( RAIN == 'Yes' )": mixed(0.2, 0.9),
    "P(not rain)": mixed(0.8, 0.1),
    "P(rain = yes | 10 < temp < 15)": RAIN_IF_WARM,
    "Pr[rain != no given temp >= 10 and 15 > temp]": RAIN_IF_WARM,
    "P(rain=yes|temp in [10,15])": RAIN_IF_WARM,
    "P(rain = yes | temp = 9.5)": mixed(0.2 * AT_NINE[0], 0.9 * AT_NINE[1]) / mixed(*AT_NINE),
    "P(temp < -1e0)": mixed(norm(12, 4).cdf(-1), norm(5, 4).cdf(-1)),
    "P(home city = New York, rain)": mixed(0.3 * 0.2, 0.1 * 0.9),
    'P(home city in {Paris, "<none>"})': mixed(0.7, 0.9),
    "P(`home city` not in (Paris))": mixed(0.5, 0.9),
    "P(size > 1)": mixed(0.8, 0),
    "P(size = 2.0 | size ≤ 2)": mixed(0.3, 0) / mixed(0.5, 1),
    "P(calls < 2)": mixed(poisson(2).cdf(1), poisson(4).cdf(1)),
    "P(calls <= 2)": mixed(poisson(2).cdf(2), poisson(4).cdf(2)),
    "P(calls = 3)": mixed(poisson(2).pmf(3), poisson(4).pmf(3)),
    "E[temp | rain=yes]": mixed(0.2 * 12, 0.9 * 5) / mixed(0.2, 0.9),
    "E(temp^2)": mixed(144 + 16, 25 + 16),
    "E[temp * temp]": mixed(144 + 16, 25 + 16),
    "E[temp * size]": mixed(12 * 3.3, 5),
}


@pytest.mark.parametrize("text", ANSWERS)
def test_answers_match_the_mixture_worked_by_hand(cli, model, text):
    assert json.loads(cli("query", model, text, "--json").out)["value"] == pytest.approx(ANSWERS[text])


def test_a_bare_variable_gives_its_distribution(cli, model):
    assert cli("query", model, "P(rain)").out == "P(rain = no) = 0.59\nP(rain = yes) = 0.41\n"


@pytest.mark.parametrize(
    ("options", "lower", "upper"),
    [
        ([], 0.9 * 0.41 + 0.1 * 0.2, 0.9 * 0.41 + 0.1 * 0.9),
        (["--set", "total-variation", "--exact"], 0.41 - 0.1 * 0.7, 0.41 + 0.1 * 0.7),
        (["--leaves"], 0.9 * (0.9 * 0.41 + 0.1 * 0.2), 0.9 * (0.9 * 0.41 + 0.1 * 0.9) + 0.1),
    ],
)
def test_bounds(cli, model, options, lower, upper):
    answer = json.loads(cli("query", model, "P(rain = yes)", "--epsilon", 0.1, "--json", *options).out)
    assert [answer["lower"], answer["upper"], answer["exact"]] == pytest.approx([lower, upper, True])


def test_a_credal_circuit_answers_with_its_own_sets(cli, tmp_path):
    cp.CredalCircuit(weather(cp.Intervals([0.5, 0.2], [0.8, 0.5]))).save(tmp_path / "m")
    assert "in [0.34, 0.55] (exact bounds" in cli("query", tmp_path / "m", "P(rain = yes)").out
    cli("query", tmp_path / "m", "P(rain = yes)", "--epsilon", 0.1, fails="states its own sets")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rain = yes", "expected P or E"),
        ("P(rain = yes", "expected ')' but found the end"),
        ("P(rain = yes or temp > 3)", "x in {a, b}"),
        ("P(rian = yes)", "did you mean 'rain'"),
        ("P(rain = maybe)", "'maybe' is not a value of 'rain'"),
        ("P(rain > no)", "no order"),
        ("P(temp > warm)", "is a number, not 'warm'"),
        ("P(temp)", "a value or a range"),
        ("P(15 < temp < 10)", "no value of 'temp'"),
        ("E[rain]", "needs numbers"),
        ("P(rain = yes | calls = 1.5)", "probability zero"),
    ],
)
def test_a_mistake_is_named(cli, model, text, message):
    cli("query", model, text, fails=message)


def test_dates_are_compared_as_dates():
    resolver = Resolver([Variable("day", "date")])
    between = resolver.factors(parse_query("P(2024-01-01 <= day <= 2024-01-02 12:00)").event)["day"]
    start = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC).timestamp()
    assert (between.low, between.high) == (start, start + 36 * 3600)
    with pytest.raises(QueryError, match="is a date"):
        resolver.factors(parse_query("P(day > 2024)").event)


def test_the_mean_of_a_date_is_a_date(cli, tmp_path):
    cp.Circuit(cp.Gaussian(Variable("day", "date"), 365 * 86400, 1000)).save(tmp_path / "m")
    assert cli("query", tmp_path / "m", "E[day]").out == "E[day] = 1971-01-01 00:00:00\n"


def test_mangled_queries_are_answered_or_refused():
    circuit, rng = cp.Circuit(weather()), random.Random(0)
    resolver = Resolver(circuit.layout.variables)
    pieces = [*"()[]{}|,<>=!*^'\"` \n\0é²٣-.", "in", "not", "and", "1e999", "nan", "temp", "rain", "9" * 400]
    answered = 0
    for _ in range(3000):
        text = rng.choice(list(ANSWERS))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", rng.choice(pieces)]) + text[at + rng.randint(0, 2) :]
        try:
            query = parse_query(text)
            questions, given = resolver.questions(query), resolver.evidence(query.given)
            values = [circuit.expectation(factors, given or None) for factors in questions.values()]
        except (QueryError, cp.DataError, cp.ImpossibleEvidenceError):
            continue
        answered += 1
        assert all(value == value if query.powers else 0 <= value <= 1 + 1e-12 for value in values), text
    assert answered > 100


@pytest.fixture(scope="module", params=["density", "classifier"])
def counted(request, tmp_path_factory):
    """Naive Bayes on a count, a day and a share, with the path of its file."""
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(9, size=300), "D")
    X = pd.DataFrame({"kids": rng.poisson(1.5, 300), "day": days, "share": rng.random(300)})
    kind = cp.CircuitDensity if request.param == "density" else cp.CredalClassifier
    fitted, path = kind(cp.NaiveBayes()).fit(X, rng.integers(2, size=300)), tmp_path_factory.mktemp("q") / "m"
    fitted.save(path)
    return fitted, path


@pytest.mark.parametrize(
    ("text", "name", "low", "high"),
    [
        ("kids = 0", "kids", None, 0.5),
        ("kids = 2", "kids", 1.5, 2.5),
        ("kids >= 0", "kids", None, None),
        ("kids >= 1", "kids", 0.5, None),
        ("kids > 1", "kids", 1.5, None),
        ("0.2 < kids < 3", "kids", 0.5, 2.5),
        ("kids in {2, 1}", "kids", 0.5, 2.5),
        ("day = 2024-01-03", "day", "2024-01-02 12:00", "2024-01-03 12:00"),
        ("day > 2024-01-03", "day", "2024-01-03 12:00", None),
        ("share > 0.5", "share", 0.5, None),
    ],
)
def test_a_whole_number_stands_for_all_that_round_to_it(cli, counted, text, name, low, high):
    fitted, path = counted
    outcome = cli("query", path, f"P({text})", "--json")
    assert json.loads(outcome.out)["value"] == pytest.approx(
        fitted.circuit_.probability({name: cp.Between(low, high)})
    )
    assert "warning" not in outcome.err


def test_values_that_a_column_did_not_hold(cli, counted):
    _, path = counted
    assert "30 is outside the training range of 'share', 0.0" in cli("query", path, "P(share > 30)").err
    assert "2024-01-01 to 2024-01-09" in cli("info", path).out
    cli("query", path, "P(share > 0.5 | kids in {1, 2})")
    cli("query", path, "P(kids = 1.5)", fails="no value of 'kids'")
    cli("query", path, "P(kids in {1, 3})", fails="--categorical")

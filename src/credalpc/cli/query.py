"""``credalpc query``."""

import decimal
import math
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any

import typer

import credalpc
from credalpc.cli.console import say, working
from credalpc.cli.info import print_json
from credalpc.cli.models import circuit_of, is_classifier, load_model
from credalpc.cli.options import Json, ModelPath
from credalpc.cli.syntax import EXAMPLES, parse_query

_EPOCH = datetime(1970, 1, 1)


class SetKind(StrEnum):
    """The local sets that one number describes."""

    contamination = "contamination"
    dirichlet = "dirichlet"
    total_variation = "total-variation"


def _local_set(kind: str, epsilon: float) -> Any:
    if kind == SetKind.total_variation:
        return credalpc.TotalVariation(epsilon)
    if kind == SetKind.dirichlet and epsilon < 1:
        return credalpc.ImpreciseDirichlet(epsilon / (1 - epsilon))
    return credalpc.Contamination(epsilon)


def _circuits(model: Any, epsilon: float | None, kind: str | None, leaves: bool) -> tuple[Any, Any, str]:
    """The precise circuit and the credal one, either of which may be None, and words for the imprecision."""
    circuit = circuit_of(model)
    if circuit.layout.is_credal:
        if epsilon is not None or kind or leaves:
            raise ValueError("this circuit states its own sets, so it takes no --epsilon, --set or --leaves")
        return None, circuit, "the circuit's own sets"
    if is_classifier(model):
        kind = kind or model.imprecision
        if epsilon is None:
            if getattr(model.epsilon_, "ndim", 0):
                raise ValueError("this classifier has an epsilon for each class: choose one with --epsilon")
            epsilon = float(model.epsilon_)
    if epsilon is None:
        if kind or leaves:
            raise ValueError("say how imprecise with --epsilon")
        return circuit, None, ""
    kind = kind or SetKind.contamination
    return circuit, circuit.credal(_local_set(kind, epsilon), leaves=leaves), f"{kind} {epsilon:.4g}"


def _answer(precise: Any, credal: Any, factors: Any, given: Any, exact: bool) -> dict[str, Any]:
    answer: dict[str, Any] = {}
    if credal is not None:
        bounds = credal.expectation(factors, given=given, exact=exact)
        answer = {"lower": float(bounds.lower), "upper": float(bounds.upper), "exact": bool(bounds.exact)}
    if precise is not None:
        try:
            answer["value"] = float(precise.expectation(factors, given=given))
        except credalpc.ImpossibleEvidenceError:
            if credal is None:  # Otherwise some other member of the set allows the evidence.
                raise
    return answer


def _as_dates(answer: dict[str, Any]) -> dict[str, Any]:
    """An answer in seconds since 1970, as UTC times."""
    roundings: dict[str, Any] = {"value": round, "lower": math.floor, "upper": math.ceil}
    times = {
        key: _EPOCH + timedelta(seconds=whole(answer[key]))
        for key, whole in roundings.items()
        if key in answer
    }
    return answer | times


def _shown(value: float | datetime, rounding: str = decimal.ROUND_HALF_EVEN) -> str:
    """Six digits. A bound is rounded away from the truth, once floating-point noise is gone."""
    if isinstance(value, datetime):
        return str(value)
    return f"{float(decimal.Context(6, rounding).create_decimal(f'{value:.13g}')):.6g}"


def _line(answer: dict[str, Any], imprecision: str) -> str:
    parts = [f"= {_shown(answer['value'])}"] if "value" in answer else []
    if "lower" in answer:
        lower = _shown(answer["lower"], decimal.ROUND_FLOOR)
        upper = _shown(answer["upper"], decimal.ROUND_CEILING)
        parts.append(
            f"in [{lower}, {upper}] ({'exact' if answer['exact'] else 'outer'} bounds under {imprecision})"
        )
    return f"{answer['query']} {', '.join(parts)}"


def query(
    model: ModelPath,
    text: Annotated[str, typer.Argument(metavar="QUERY", help=f"Such as {EXAMPLES}.", show_default=False)],
    epsilon: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, metavar="LEVEL", help="Give bounds at this imprecision. [default: the model's]"
        ),
    ] = None,
    kind: Annotated[
        SetKind | None, typer.Option("--set", "--imprecision", help="The kind of local set.")
    ] = None,
    leaves: Annotated[bool, typer.Option("--leaves", help="Make the leaves imprecise too.")] = False,
    exact: Annotated[bool, typer.Option("--exact", help="Tighten outer bounds by branching.")] = False,
    as_json: Json = False,
) -> None:
    """Answer one probability or expectation, with bounds.

    \b
    P(rain = yes | 10 < temp < 15)        E[temp | rain = yes]
    P(rain | temp = 9.5)                  E[temp^2]
    P(city in {Paris, Rome}, age >= 18)   E[x * y | city != "New York"]
    """
    parsed = parse_query(text)
    with working(bar=False):
        from credalpc.cli.factors import Resolver

        loaded = load_model(model)
        resolver = Resolver(circuit_of(loaded).layout.variables, getattr(loaded, "ranges_", None))
        questions, given = resolver.questions(parsed), resolver.evidence(parsed.given) or None
        precise, credal, imprecision = _circuits(loaded, epsilon, kind, leaves)
        answers = [
            {"query": f"P({event}{' | ...' if given else ''})" if event else text.strip()}
            | _answer(precise, credal, factors, given, exact)
            for event, factors in questions.items()
        ]
    if [(resolver.variable(name).kind, power) for name, power in parsed.powers] == [("date", 1)]:
        answers = [_as_dates(answer) for answer in answers]
    if as_json:
        print_json(answers[0] if "" in questions else answers)
        return
    for answer in answers:
        say(_line(answer, imprecision))

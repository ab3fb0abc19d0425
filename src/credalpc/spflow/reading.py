"""Reading the circuits that SPFlow 0.0.41 writes."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from credalpc.arrays import Floats
from credalpc.circuit import Circuit
from credalpc.data.variables import Variable
from credalpc.errors import CircuitError
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.model.leaves.histogram import Histogram
from credalpc.model.leaves.poisson import Poisson
from credalpc.model.nodes import Node, Product, Sum
from credalpc.spflow.syntax import Record, parse

_DISCRETE = ("Categorical", "Bernoulli")
_LEAVES = (*_DISCRETE, "Gaussian", "Poisson", "Histogram")
#: How far from 1 printing can move a total: weights may be float32, and histograms have four decimals.
_WEIGHT_ROUNDING = 1e-5
_HISTOGRAM_ROUNDING = 1e-2


def read_spflow(path: str | os.PathLike[str]) -> Circuit:
    """Read a circuit from the output of SPFlow's ``spn_to_str_equation`` or ``to_JSON``.

    The text repeats a shared node under each parent, so it reads as a tree; in JSON a repeated ``id`` is one
    shared node. Both give the same likelihoods, but a tree's credal bounds can be wider.

    Variables are named ``"V0"``, ``"V1"``, ... and ordered by that number. If the text has feature names they
    are kept, in order of appearance. Leaves may be Categorical, Bernoulli (read as two categories), Gaussian,
    Poisson or Histogram. A variable whose leaves are all certain of one category, as a class is, gets
    indicators, which stay precise in credal queries.

    Three things differ from SPFlow, so that the result is a distribution. A histogram is scaled to an area of
    1, with a warning if that is more than rounding. It is 0 outside its breaks, not 2e-16. A category beyond
    a leaf's list has probability 0, not 1.

    Raises
    ------
    CircuitError
        If the file is in neither format, or its circuit is not valid.
    """
    try:
        # Absurd numbers fail the checks on the nodes; their overflow on the way is no news.
        with np.errstate(over="ignore", invalid="ignore"):
            return _circuit(parse(Path(path).read_text(encoding="utf-8-sig")))
    except (CircuitError, UnicodeDecodeError) as error:
        raise CircuitError(f"cannot read {os.fspath(path)} as an SPFlow circuit: {error}") from error


def _circuit(records: list[Record]) -> Circuit:
    variables, certain = _variables(records)
    nodes: list[Node] = []
    areas = [1.0]
    for record in records:
        children = [nodes[child] for child in record.children]
        with _naming(record):
            if record.family == "Sum":
                nodes.append(Sum(children, _unrounded(_numbers(record, "weights"))))
            elif record.family == "Product":
                nodes.append(Product(children))
            elif record.family == "Histogram":
                breaks, densities, area = _histogram(record)
                nodes.append(Histogram(variables[record.variable], breaks, densities / area))
                areas.append(area)
            else:
                nodes.append(_leaf(record, variables[record.variable], record.variable in certain))
    circuit = Circuit(nodes[-1], variables=list(variables.values()))
    if max(areas) > 1 + _HISTOGRAM_ROUNDING or min(areas) < 1 - _HISTOGRAM_ROUNDING:
        warnings.warn(
            f"histograms with areas from {min(areas):.3g} to {max(areas):.3g} were scaled to 1, "
            "so likelihoods differ from SPFlow's",
            stacklevel=3,
        )
    return circuit


def _variables(records: list[Record]) -> tuple[dict[str, Variable], set[str]]:
    """Return the variables by name and in order, and the names of those whose leaves are all certain."""
    sizes: dict[str, int] = {}
    uncertain = set()
    for record in records:
        if record.variable:
            with _naming(record):
                shares = _shares(record) if record.family in _DISCRETE else np.empty(0)
            sizes[record.variable] = max(sizes.get(record.variable, 0), len(shares))
            if np.count_nonzero(shares) != 1 or shares.max() != 1:
                uncertain.add(record.variable)
    names = list(sizes)
    if all(re.fullmatch(r"V[0-9]{1,18}", name) for name in names):
        names.sort(key=lambda name: int(name[1:]))
    variables = {
        name: Variable(name, "category", tuple(range(sizes[name]))) if sizes[name] else Variable(name)
        for name in names
    }
    return variables, set(names) - uncertain


def _leaf(record: Record, variable: Variable, certain: bool) -> Node:
    if record.family in _DISCRETE:
        shares = _shares(record)
        if certain:
            return Indicator(variable, int(shares.argmax()))
        return Categorical(variable, np.pad(shares, (0, len(variable.categories) - len(shares))))
    if record.family == "Gaussian":
        return Gaussian(variable, _number(record, "mean"), _number(record, "stdev"))
    if record.family == "Poisson":
        return Poisson(variable, _number(record, "mean"))
    raise CircuitError(f"only these leaves can be read: {', '.join(_LEAVES)}")


def _shares(record: Record) -> Floats:
    if record.family == "Bernoulli":
        success = _number(record, "p")
        return np.array([1 - success, success])
    return _unrounded(_numbers(record, "p"))


def _histogram(record: Record) -> tuple[Floats, Floats, float]:
    breaks, densities = _numbers(record, "breaks"), _numbers(record, "densities")
    if len(breaks) != len(densities) + 1:
        raise CircuitError(f"{len(densities)} densities need {len(densities) + 1} breaks, not {len(breaks)}")
    # Rounding to four decimals can close a narrow bin.
    widths = np.diff(breaks)
    area = float(densities @ widths)
    if not 0 < area < np.inf:
        raise CircuitError(f"its area is {area}")
    return np.append(breaks[:-1][widths != 0], breaks[-1]), densities[widths != 0], area


def _unrounded(shares: Floats) -> Floats:
    total = float(shares.sum())
    return shares / total if abs(total - 1) < _WEIGHT_ROUNDING else shares


def _numbers(record: Record, name: str) -> Floats:
    """Read a number, a list, or either as Python or NumPy prints it."""
    if name not in record.parameters:
        raise CircuitError(f"it has no {name!r}")
    value = record.parameters[name]
    if isinstance(value, str):
        if "..." in value:
            raise CircuitError(
                f"NumPy cut {name!r} short; write it after np.set_printoptions(threshold=10**9)"
            )
        value = value.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    try:
        numbers = np.array([float(item) for item in (value if isinstance(value, list) else [value])])
    except (TypeError, ValueError, OverflowError):
        numbers = np.empty(0)
    if not len(numbers) or not np.isfinite(numbers).all():
        raise CircuitError(f"{name!r} must hold finite numbers, not {str(record.parameters[name])[:60]!r}")
    return numbers


def _number(record: Record, name: str) -> float:
    numbers = _numbers(record, name)
    if len(numbers) != 1:
        raise CircuitError(f"{name!r} must be one number, not {len(numbers)}")
    return float(numbers[0])


@contextmanager
def _naming(record: Record) -> Iterator[None]:
    """Add the node's place in the file to an error."""
    try:
        yield
    except CircuitError as error:
        raise CircuitError(f"the {record.family} {record.where}: {error}") from error

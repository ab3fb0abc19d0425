"""``credalpc info`` and ``credalpc draw``: what a saved model holds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from credalpc.cli.console import say, show_table
from credalpc.cli.models import circuit_of, is_classifier, load_model
from credalpc.cli.options import Json, ModelPath
from credalpc.formats.atomic import atomic_write, check_output

if TYPE_CHECKING:
    from credalpc.data.grids import Grid

_SET_ASIDE = {"identifier": "an identifier", "constant": "the same in every row", "empty": "empty"}


def _few(values: Sequence[Any], most: int = 6) -> str:
    shown = ", ".join(str(value)[:24] for value in values[:most])
    return f"{shown}, ... ({len(values):,} in all)" if len(values) > most else shown


def range_text(kind: str, grid: "Grid") -> str:
    """The least and the most of a column's training values."""
    import numpy as np

    from credalpc.data.cells import seconds_to_dates

    ends = grid.least, grid.most
    if kind == "date":
        return " to ".join(map(str, seconds_to_dates(np.array(ends)).astype("datetime64[D]")))
    return " to ".join(f"{end:.15g}" if grid.step else f"{end:.6g}" for end in ends)


def _columns(model: Any) -> list[dict[str, Any]]:
    columns = model.columns_ if hasattr(model, "columns_") else model.layout.variables
    return [vars(column) for column in columns]


def show_columns(model: Any, dropped: Sequence[str] = ()) -> None:
    """Print how the model reads each column."""
    rows: list[Sequence[object]] = [("column", "read as", "missing", "values")]
    ranges = getattr(model, "ranges_", {})
    for column in _columns(model):
        missing = f"{column['missing']:,}" if column.get("missing") else ""
        if why := column.get("set_aside"):
            rows.append((column["name"], "not used", missing, _SET_ASIDE[why]))
        elif grid := ranges.get(column["name"]):
            rows.append((column["name"], column["kind"], missing, range_text(column["kind"], grid)))
        else:
            rows.append((column["name"], column["kind"], missing, _few(column["categories"])))
    rows += [(name, "dropped", "", "") for name in dropped]
    if is_classifier(model):
        rows.append((model.target_, "target", "", _few(model.classes_.tolist(), 12)))
    show_table(rows, right=[2])


def describe_fit(model: Any) -> None:
    """Print what an estimator chose."""
    say(f"Model: {model.description_}")
    if not is_classifier(model):
        return
    level = model.epsilon_
    if getattr(level, "ndim", 0):
        shown = ", ".join(
            f"{each:.3g} for {label}" for label, each in zip(model.classes_, level, strict=True)
        )
    else:
        shown = f"{level:.3g}"
    if isinstance(model.epsilon, str):
        shown += f", chosen for the {'lowest cost' if model.costs else 'best u65'} on held-out rows"
    elif not isinstance(model.epsilon, int | float):
        shown += f", which guarantees {model.epsilon!r}"
    say(f"Epsilon ({model.imprecision}): {shown}")
    for (true, decided), cost in (model.costs or {}).items():
        say(f"Cost of deciding {decided} when the truth is {true}: {cost:g}")


def _facts(model: Any) -> dict[str, Any]:
    facts = {"kind": type(model).__name__, "columns": _columns(model), "circuit": circuit_of(model).stats()}
    if hasattr(model, "description_"):
        facts["description"] = model.description_
    if is_classifier(model):
        costs = [[true, decided, cost] for (true, decided), cost in (model.costs or {}).items()]
        facts |= {"target": model.target_, "classes": model.classes_, "costs": costs}
        facts |= {"imprecision": model.imprecision, "epsilon": model.epsilon_, "epsilon_from": model.epsilon}
    return facts


def print_json(value: Any) -> None:
    """Print a value as JSON. What JSON has no type for becomes text."""
    print(
        json.dumps(
            value, indent=2, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)
        )
    )


def info(model: ModelPath, as_json: Json = False) -> None:
    """Describe a saved model."""
    loaded = load_model(model)
    facts = _facts(loaded)
    if as_json:
        print_json(facts)
        return
    say(f"{model}: {facts['kind']}")
    show_columns(loaded)
    if "description" in facts:
        describe_fit(loaded)
    say("Circuit: " + ", ".join(f"{count:,} {name}" for name, count in facts["circuit"].items()))


def draw(
    model: ModelPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help=".png, .svg, .pdf or .dot [default: print DOT]"),
    ] = None,
    max_nodes: Annotated[
        int, typer.Option(min=1, max=2000, metavar="N", help="Show about this many nodes, from the root.")
    ] = 50,
) -> None:
    """Draw a model's circuit, or print it as DOT text."""
    from credalpc.formats import drawing

    layout = circuit_of(load_model(model)).layout
    if output is None:
        print(drawing.to_dot(layout, max_nodes), end="")
        return
    check_output(output, [model])
    with atomic_write(output) as file:
        if output.suffix.lower() in (".dot", ".gv"):
            file.write(drawing.to_dot(layout, max_nodes).encode())
            return
        import matplotlib.pyplot as plt

        plt.switch_backend("agg")
        drawing.draw(layout, max_nodes=max_nodes)
        plt.savefig(file, format=output.suffix[1:].lower() or "png", dpi=130)
        plt.close()

"""``credalpc fit``."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import credalpc
from credalpc.cli.console import say, working
from credalpc.cli.info import describe_fit, show_columns
from credalpc.cli.models import show_notes
from credalpc.cli.options import Jobs, TablePath, reads_table
from credalpc.data.variables import Kind
from credalpc.formats.atomic import check_output
from credalpc.tables.options import ReadOptions

if TYPE_CHECKING:
    from credalpc.tables.training import TrainingTable


def _columns(purpose: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"{purpose} Repeatable.")


def _share(purpose: str) -> Any:
    return typer.Option(metavar="SHARE", help=purpose)


def _categorical_features(data: "TrainingTable") -> Any:
    """The estimator's own choice, except that an identifier or a pair of numbers is read as the user said."""
    from credalpc.data.schema import infer_schema
    from credalpc.data.tables import as_table

    if not data.stated:
        return "auto"
    own = infer_schema(as_table(data.features), for_classes=data.target is not None).variables
    kinds = {variable.name: variable.kind for variable in own} | data.stated
    return [name for name in data.features if kinds.get(name) == "category"]


@reads_table
def fit(
    reading: ReadOptions,
    table: TablePath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="Where to save the model.")],
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The class: a name, a position from 1, or 'last'.")
    ] = None,
    density: Annotated[bool, typer.Option("--density", help="Learn a density, with no target.")] = False,
    structure: Annotated[
        str, typer.Option(metavar="NAME", help="Such as forest, naive-bayes or 'PerClass(LearnSPN())'.")
    ] = "auto",
    training: Annotated[
        str, typer.Option(metavar="NAME", help="Such as em, none or 'Adam(epochs=10, device=\"cuda\")'.")
    ] = "auto",
    coverage: Annotated[float | None, _share("Promise that sets hold the true class this often.")] = None,
    per_class: Annotated[
        bool, typer.Option("--per-class", help="Promise --coverage for each class.")
    ] = False,
    max_error: Annotated[float | None, _share("Promise at most this error among single answers.")] = None,
    confidence: Annotated[float, _share("How sure the promise of --max-error is.")] = 0.95,
    epsilon: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="LEVEL", help="Fix the imprecision. [default: auto]")
    ] = None,
    cost: Annotated[
        list[str] | None,
        typer.Option(metavar="TRUE:DECIDED=COST", help="What one error costs; others cost 1. Repeatable."),
    ] = None,
    imprecision: Annotated[
        str, typer.Option(metavar="KIND", help="contamination or dirichlet.")
    ] = "contamination",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The random seed.")] = 0,
    jobs: Jobs = None,
    drop: Annotated[list[str] | None, _columns("Leave a column out.")] = None,
    categorical: Annotated[list[str] | None, _columns("Read a column as categories.")] = None,
    numeric: Annotated[list[str] | None, _columns("Read a column as numbers.")] = None,
    date: Annotated[list[str] | None, _columns("Read a column as dates.")] = None,
    keep_case: Annotated[bool, typer.Option("--keep-case", help="Keep 'low' and 'Low' apart.")] = False,
    not_missing: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="A category such as NA. Repeatable.")
    ] = None,
) -> None:
    """Learn a model from a table, and show how each column was read."""
    if density == (target is not None):
        raise ValueError("name the class column with --target, or else pass --density")
    if density and (cost or (epsilon, coverage, max_error) != (None, None, None)):
        raise ValueError("a density has no classes, so it takes no costs, guarantee or epsilon")

    from credalpc.cli.settings import parse_costs, parse_epsilon, parse_structure, parse_training
    from credalpc.data.schema import IdentifierWarning
    from credalpc.tables.training import read_training

    check_output(output, [table])
    settings = {"structure": parse_structure(structure), "random_state": seed, "n_jobs": jobs}
    settings["training"] = parse_training(training)
    level = parse_epsilon(epsilon, coverage, per_class, max_error, confidence)
    stated: dict[Kind, list[str] | None] = {"category": categorical, "number": numeric, "date": date}
    kinds = {name: kind for kind, names in stated.items() for name in names or ()}
    with working() as bar:
        warnings.simplefilter("ignore", IdentifierWarning)  # The list of columns says so.
        bar("Reading")
        data = read_training(
            table,
            target,
            reading,
            drop=drop or (),
            kinds=kinds,
            keep_case=keep_case,
            not_missing=not_missing or (),
        )
        show_notes(data.notes)
        settings["categorical_features"] = _categorical_features(data)
        bar("Fitting")
        if density:
            model: Any = credalpc.CircuitDensity(**settings).fit(data.features, progress=bar)
        else:
            costs = parse_costs(cost or (), data.target.cat.categories.tolist())
            model = credalpc.CredalClassifier(epsilon=level, costs=costs, imprecision=imprecision, **settings)
            model.fit(data.features, data.target, progress=bar)
        model.save(output)
    say(f"Read {len(data.features):,} rows:")
    show_columns(model, data.dropped)
    describe_fit(model)
    say(f"Saved {output}")

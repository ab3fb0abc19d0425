"""``credalpc evaluate``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from credalpc.cli.console import remark, say, show_table, working
from credalpc.cli.info import print_json
from credalpc.cli.models import features, load_model, need_classifier, open_for, show_notes
from credalpc.cli.options import Epsilon, Jobs, Json, ModelPath, TablePath, reads_table
from credalpc.formats.atomic import atomic_write, check_output
from credalpc.tables.options import ReadOptions

if TYPE_CHECKING:
    from credalpc.evaluation import Evaluation


def show_measures(result: "Evaluation") -> None:
    """Print the main measures."""
    from credalpc.evaluation import readable

    show_table(readable(result.summary()).values(), right=[1])


def _labelled_rows(model: Any, table: str, reading: ReadOptions, target: str | None) -> tuple[Any, Any, Any]:
    """The features, the classes and the numbers of the rows that have a class."""
    from credalpc.data.rows import listed
    from credalpc.tables.training import unlabelled_note

    with open_for(model, table, reading, labelled=True, target=target) as opened:
        piece = opened.whole()
    labels = piece.frame[model.target_]
    known = labels.notna().to_numpy()
    unknown = [label for label in labels.cat.categories if label not in set(model.classes_.tolist())]
    if len(unknown) == len(labels.cat.categories):
        classes = listed(model.classes_.tolist())
        raise ValueError(f"no row's {target or model.target_!r} is one of the model's classes, {classes}")
    if unknown:
        remark(f"warning: the model has no class {listed(unknown)}, so it never predicts such rows rightly")
    if not known.all():
        show_notes([unlabelled_note(model.target_, piece.numbers[~known])])
    return features(model, piece.frame[known]), labels[known], piece.numbers[known]


@reads_table
def evaluate(
    reading: ReadOptions,
    model: ModelPath,
    table: TablePath,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page of charts.")
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(
            "--folds", "--cv", min=2, metavar="N", help="Cross-validate: refit with the model's settings."
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The class column, if its name differs from training."),
    ] = None,
    epsilon: Epsilon = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The seed of the folds.")] = 0,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Measure a classifier on labelled rows.

    Use rows that it was not fitted on, or else --folds.
    """
    from credalpc import evaluation

    if report is not None:
        check_output(report, [model, table])
    with working() as bar:
        bar("Reading")
        loaded = load_model(model, jobs, epsilon)
        need_classifier(loaded, model, "evaluate")
        X, y, numbers = _labelled_rows(loaded, table, reading, target)
        if folds is None:
            result = evaluation.evaluate(loaded, X, y, progress=bar)
        else:
            result = evaluation.cross_evaluate(loaded, X, y, folds, seed=seed, progress=bar)
        scope = f"{len(X):,} rows" + (f", cross-validated in {folds} folds" if folds else "")
        scope += "" if result.epsilon is None else f", at epsilon {result.epsilon:.3g}"
        if report is not None:
            from credalpc.report import html_report

            bar("Writing the report")
            title = f"{model.name} on {'standard input' if table == '-' else Path(table).name}"
            page = html_report(result, title, f"{scope}. Model: {loaded.description_}", numbers)
            with atomic_write(report) as file:
                file.write(page.encode(errors="replace"))
            remark(f"Wrote {report}")
    if as_json:
        print_json(result.summary())
    else:
        say(f"{scope}:")
        show_measures(result)

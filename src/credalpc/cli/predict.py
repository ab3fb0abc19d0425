"""``credalpc predict``."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from credalpc.cli.console import Bar, remark, working
from credalpc.cli.models import features, is_classifier, load_model, open_for
from credalpc.cli.options import Epsilon, Jobs, ModelPath, TablePath, reads_table
from credalpc.formats.atomic import check_output
from credalpc.tables.options import ReadOptions

if TYPE_CHECKING:
    from credalpc.tables.scoring import ScoringTable


def _answers(model: Any, frame: Any) -> Iterator[tuple[slice, dict[str, Any]]]:
    """The columns to write, for consecutive parts of the frame."""
    if is_classifier(model):
        yield from model.decide_parts(model.encode(frame))
        return
    scores = model.score_samples(frame) if hasattr(model, "score_samples") else model.log_likelihood(frame)
    if hasattr(scores, "lower"):
        yield slice(None), {"lower": scores.lower, "upper": scores.upper, "exact": scores.exact}
    else:
        yield slice(None), {"log_likelihood": scores}


def _scored(model: Any, table: "ScoringTable", bar: Bar, tally: Counter[str]) -> Iterator[dict[str, Any]]:
    for piece in table:
        for part, answers in _answers(model, features(model, piece.frame)):
            if reasons := answers.get("reason"):
                tally.update({why: (reasons.codes == code).sum() for code, why in enumerate(reasons.levels)})
            carried = {}
            for name, cells in piece.carried.items():
                while name in answers or name in carried:
                    name = f"input_{name}"
                carried[name] = cells[part]
            yield carried | answers
        tally["rows"] += len(piece.numbers)
        bar("Predicting", tally["rows"], table.source.estimated_rows)


@reads_table
def predict(
    reading: ReadOptions,
    model: ModelPath,
    table: TablePath,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help=".csv, .tsv, .csv.gz or .parquet [default: print CSV]"
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option("--keep", "--id", metavar="COLUMN", help="Copy a column to the output. Repeatable."),
    ] = None,
    epsilon: Epsilon = None,
    jobs: Jobs = None,
) -> None:
    """Decide on each row, or defer it.

    Each row gets a class, probability bounds, a set of classes and a robustness; under a model without
    classes, its log-likelihood. The table may be larger than memory.
    """
    from credalpc.tables.writing import write_csv, write_table

    output = None if str(output) == "-" else output
    check_output(output, [model, table])
    tally: Counter[str] = Counter()
    with working(bar=output is not None or not sys.stdout.isatty()) as bar:
        bar("Predicting")
        loaded = load_model(model, jobs, epsilon)
        with open_for(loaded, table, reading, carry=keep or ()) as opened:
            pieces = _scored(loaded, opened, bar, tally)
            if output is None:
                write_csv(pieces, sys.stdout.buffer)
                sys.stdout.flush()
            else:
                write_table(pieces, output)
    summary = f"Scored {tally['rows']:,} row{'s' * (tally['rows'] != 1)}"
    if is_classifier(loaded):
        ambiguous, novel = tally["ambiguous"], tally["novel"]
        decided = tally["rows"] - ambiguous - novel
        summary += f": {decided:,} decided, {ambiguous:,} deferred as ambiguous, {novel:,} as novel"
    remark(summary)

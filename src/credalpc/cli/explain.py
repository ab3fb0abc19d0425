"""``credalpc explain``."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from credalpc.cli.console import remark, say, show_table, working
from credalpc.cli.info import print_json
from credalpc.cli.models import features, load_model, need_classifier, open_for
from credalpc.cli.options import Epsilon, Jobs, Json, ModelPath, TablePath, reads_table
from credalpc.tables.options import ReadOptions

if TYPE_CHECKING:
    from credalpc.estimators.explain import Explanation
    from credalpc.tables.scoring import ScoringTable

_STEP = 2048


def _chosen(
    model: Any, table: "ScoringTable", wanted: set[int], limit: int
) -> Iterator[tuple[Any, Any, Any]]:
    """Groups of rows to explain, with their numbers and identifiers: those wanted, or the first deferred."""
    import numpy as np

    left = len(wanted) or limit
    for piece in table:
        frame = features(model, piece.frame)
        for start in range(0, len(frame), _STEP):
            part = slice(start, start + _STEP)
            if wanted:
                picked = np.isin(piece.numbers[part], list(wanted))
            else:
                picked = model.decide(frame.iloc[part])["reason"].notna()
            rows = start + np.flatnonzero(picked)[:left]
            if len(rows):
                carried = [
                    {name: cells[row].as_py() for name, cells in piece.carried.items()} for row in rows
                ]
                yield frame.iloc[rows], piece.numbers[rows].tolist(), carried
            if not (left := left - len(rows)):
                return


def _show(number: int, carried: dict[str, Any], why: "Explanation") -> None:
    from credalpc.estimators.explain import cell_text

    names = "".join(f", {name} {value}" for name, value in carried.items())
    say(f"Row {number}{names}: {why}")
    show_table(
        (
            f"{item.column} = {cell_text(item.value)}",
            f"for {why.prediction if item.weight > 0 else why.rival}",
            f"log odds {item.weight:+.2f}",
        )
        for item in why.evidence
    )


@reads_table
def explain(
    reading: ReadOptions,
    model: ModelPath,
    table: TablePath,
    row: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="A row, as a spreadsheet numbers it: a header is row 1. Repeatable."),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, metavar="N", help="Without --row: how many deferred rows.")
    ] = 10,
    keep: Annotated[
        list[str] | None,
        typer.Option("--keep", "--id", metavar="COLUMN", help="Show a column with each row. Repeatable."),
    ] = None,
    epsilon: Epsilon = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Say why rows were deferred.

    Names the rival class, the cells that weigh most, and the missing cell most likely to settle the row.
    """
    from credalpc.estimators.explain import explain as explain_rows

    found: list[tuple[int, dict[str, Any], Explanation]] = []
    with working() as bar:
        bar("Explaining")
        loaded = load_model(model, jobs, epsilon)
        need_classifier(loaded, model, "explain")
        with open_for(loaded, table, reading, carry=keep or ()) as opened:
            for frame, numbers, carried in _chosen(loaded, opened, set(row or ()), limit):
                found += zip(numbers, carried, explain_rows(loaded, frame), strict=True)
    if absent := set(row or ()) - {number for number, _, _ in found}:
        raise ValueError(f"{table} has no data in row {min(absent)}; rows are numbered as in a spreadsheet")
    if as_json:
        print_json([{"row": n, "kept": kept, **asdict(why), "sentence": str(why)} for n, kept, why in found])
        return
    for entry in found:
        _show(*entry)
    if not row and len(found) in (0, limit):
        remark(f"These are the first {limit}; --limit shows more." if found else "No row is deferred.")

"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from credalpc.tables.options import ReadOptions

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A saved model.", show_default=False)]
TablePath = Annotated[
    str,
    typer.Argument(
        metavar="TABLE",
        help="CSV (also gzipped), Parquet or a workbook; - is standard input.",
        show_default=False,
    ),
]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="Threads to use. [default: every core]")]
Epsilon = Annotated[
    float | None,
    typer.Option(min=0, max=1, metavar="LEVEL", help="Imprecision to use instead of the model's own."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _read_options(
    header: Annotated[
        bool | None,
        typer.Option("--header/--no-header", help="Whether the first row holds the columns' names."),
    ] = None,
    skip: Annotated[int, typer.Option(min=0, metavar="N", help="Rows to ignore at the top.")] = 0,
    separator: Annotated[str | None, typer.Option(metavar="CHAR", help="Between fields; or 'tab'.")] = None,
    quote: Annotated[str | None, typer.Option(metavar="CHAR", help="Around fields, \" or '.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="CHAR", help="The decimal mark, '.' or ','.")] = None,
    missing: Annotated[
        list[str] | None, typer.Option(metavar="WORD", help="A further mark of a missing cell. Repeatable.")
    ] = None,
    date_format: Annotated[str | None, typer.Option(metavar="PATTERN", help="Such as %d/%m/%Y.")] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The text encoding.")] = "utf-8",
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.")] = None,
) -> ReadOptions:
    separator = "\t" if separator in ("tab", r"\t") else separator
    words = tuple(missing or ())
    return ReadOptions(separator, quote, decimal, header, skip, words, date_format, encoding, sheet)


def reads_table(command: Callable[..., None]) -> Callable[..., None]:
    """Offer a command's first parameter, its `ReadOptions`, as one option for each field."""
    shared = inspect.signature(_read_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        command(_read_options(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [*own, *shared.values()]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options

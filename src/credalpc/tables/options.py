"""What a user may state about a table file where the file itself is ambiguous."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table file. Whatever is None is worked out from the file.

    Attributes
    ----------
    separator : the character between fields.
    quote : the character around a field that holds a separator or a line break.
    decimal : the decimal mark, "." or ",".
    header : whether the first row, after ``skip`` rows, holds the column names.
    skip : rows to ignore at the top.
    missing : further words that mark a missing cell.
    date_format : a ``strptime`` pattern for all dates.
    encoding : the text encoding.
    sheet : the worksheet's name. The default is the first that holds anything.
    """

    separator: str | None = None
    quote: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip: int = 0
    missing: tuple[str, ...] = ()
    date_format: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and not (len(self.separator) == 1 and self.separator.isascii()):
            raise ValueError(f"the separator must be one ASCII character, not {self.separator!r}")
        if self.quote not in (None, '"', "'"):
            raise ValueError(f"the quote must be \" or ', not {self.quote!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"there is no text encoding called {self.encoding!r}") from None


AUTOMATIC = ReadOptions()

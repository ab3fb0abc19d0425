"""Dates in any spelling that a whole column agrees on."""

import re
import warnings
from typing import Any

import pandas as pd
from pandas.tseries.api import guess_datetime_format

_DATE = re.compile(
    r"""(?:[a-z]{3,9},\ )?
        ( \d{4}([-/.])\d\d?\2\d\d?
        | \d\d?([-/.])\d\d?\3(\d{4}|\d\d)
        | \d\d?[- ][a-z]{3,9}[- ](\d{4}|\d\d)
        | [a-z]{3,9}\ \d\d?,?\ \d{4}
        )([ T]\d\d?:\d\d.*)?""",
    re.VERBOSE | re.IGNORECASE,
)
# pandas does not guess patterns with two-digit years.
_SHORT_YEARS = ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y", "%d %b %y"]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p"]
ISO = "ISO8601"


def looks_like_date(text: str) -> bool:
    """Whether the text has the shape of a date, with or without a time."""
    return _DATE.fullmatch(text) is not None


def candidate_patterns(texts: list[str]) -> list[str]:
    """The patterns that a column of these texts might follow."""
    dates = [text for text in texts[:: len(texts) // 20 + 1] if looks_like_date(text)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns whenever a text rules out the order asked for.
        guesses = {guess_datetime_format(text, dayfirst=first) for text in dates for first in (True, False)}
    # Nobody writes the day between the year and the month, or the month first with dots.
    usual = sorted(guess for guess in guesses if guess and not re.match(r"%Y.%d|%m\.", guess))
    return [ISO, *usual, *(day + time for time in _TIMES for day in _SHORT_YEARS)]


def parse_dates(texts: list[str], pattern: str) -> Any:
    """An array of UTC times, with NaT where a text does not follow the pattern."""
    if pattern == ISO:
        # ISO 8601 would take a bare number for a year.
        texts = [text if looks_like_date(text) else "" for text in texts]
    parsed = pd.to_datetime(pd.Index(texts, dtype=object), format=pattern, errors="coerce", utc=True)
    return parsed.tz_localize(None).to_numpy("datetime64[us]")

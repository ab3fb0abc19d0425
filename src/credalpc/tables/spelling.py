"""The many spellings of one word or number."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence

from credalpc.data.rows import listed

# "None" is absent on purpose: it is a common category.
MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null"})

_INVISIBLE = dict.fromkeys(map(ord, "\x00\u200b\ufeff"))
# What a word processor or a spreadsheet makes of quotes and hyphens as they are typed, and the true minus.
_TYPESET = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
_ACCOUNTANTS_MINUS = re.compile(r"^\((.+)\)$|^(.+[.,][0-9]+)-$")
_ACCOUNTANTS_ZERO = re.compile(r"[$€£¥] ?-|- ?[$€£¥]")
_CURRENCY = re.compile(r"^([+(-]?) ?[$€£¥] ?| ?[$€£¥](\)?)$")
# Folding would make a digit of a footnote's mark or of a power.
_RAISED = re.compile("[¹²³⁰⁴-⁹]")


def _grammar(decimal: str, group: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+)"
    return rf"[+-]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?"


_NUMBER = {".": re.compile(_grammar(".", ",")), ",": re.compile(_grammar(",", "."))}
_PLAIN = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def tidy(text: str) -> str:
    """Remove stray spaces, enclosing quotes and invisible characters, and compose accents."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].strip() if quoted else text


def fold(text: str) -> str:
    """The form shared by spellings that differ in letter case, character width or typesetting."""
    return unicodedata.normalize("NFKC", tidy(text)).translate(_TYPESET).casefold()


def number(text: str, decimal: str = ".") -> float | None:
    """Read a number, which may have thousands marks and a currency or percent sign, or give None."""
    if _RAISED.search(text):
        return None
    text = fold(text)
    if _ACCOUNTANTS_ZERO.fullmatch(text):
        return 0.0
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", _CURRENCY.sub(r"\1\2", text))
    digits = text.removesuffix("%").rstrip()
    if not _NUMBER[decimal].fullmatch(digits):
        return None
    return float(digits.translate(_PLAIN[decimal])) / (100 if text.endswith("%") else 1)


def is_number(text: str) -> bool:
    """Whether the text is a number under either decimal mark."""
    return number(text, ".") is not None or number(text, ",") is not None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark shown by most of the cells that can be read only one way, or None if there are none."""
    votes = 0
    for cell in cells:
        votes += (number(cell, ".") is not None) - (number(cell, ",") is not None)
        if abs(votes) >= 50:
            break
    return None if votes == 0 else "." if votes > 0 else ","


class Names:
    """Finds a name in a list: by its exact spelling, or else whatever its case, underscores or final period."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._index: dict[tuple[int, str], list[int]] = {}
        for position, name in enumerate(names):
            for key in self._keys(name):
                self._index.setdefault(key, []).append(position)

    @staticmethod
    def _keys(name: str) -> Iterable[tuple[int, str]]:
        folded = fold(name)
        return enumerate((name, tidy(name), folded, folded.replace("_", " ").rstrip(".")))

    def find(self, name: str) -> list[int]:
        """The positions of the best matches. More than one means that the name is ambiguous."""
        if exact := self._index.get((0, name)):
            return exact
        return next((self._index[key] for key in self._keys(name) if key in self._index), [])

    def hint(self, name: str) -> str:
        """Words for an error message about a name that is not in the list."""
        close = difflib.get_close_matches(name, self._names, n=1, cutoff=0.7)
        return f"did you mean {close[0]!r}?" if close else f"the choices are {listed(self._names)}"

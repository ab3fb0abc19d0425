"""The grammar of ``credalpc query``. It knows nothing of any model.

query      := ("P" | "E") "(" body [("|" | "given") conditions] ")"       square brackets serve too
body       := conditions for P; for E, word ["^" whole] {"*" word ["^" whole]}
conditions := condition {("," | "and" | "&") condition}
condition  := ["not"] word | word relation word [relation word] | word ["not"] "in" "{" word {"," word} "}"
"""

import re
from dataclasses import dataclass
from typing import NoReturn

EXAMPLES = "P(rain = yes | 10 < temp < 15) or E[temp | rain = yes]"

_TOKEN = re.compile(
    r"""(?P<quoted>"[^"]*"|'[^']*'|`[^`]*`)
      | (?P<mark><=|>=|==|!=|<>|&&|\*\*|[<>=≤≥≠|,&*^(){}\[\]])
      | (?P<bare>[^\s<>=≤≥≠|,&*^(){}\[\]"'`!][^\s<>=≤≥≠|,&*^(){}\[\]!]*)
      | (?P<stray>\S)""",
    re.VERBOSE,
)
_SYNONYMS = {"==": "=", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "**": "^"}
_SYNONYMS |= {"and": ",", "&": ",", "&&": ",", "given": "|", "in": "in", "not": "not", "or": "or"}
_RELATIONS = ("=", "!=", "<", "<=", ">", ">=")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class QueryError(ValueError):
    """A query cannot be read, or does not suit the model."""


@dataclass(frozen=True)
class Condition:
    """``left relation right``, where either side may be the variable.

    Besides the comparisons, ``relation`` may be ``in``, ``not in``, ``in[]`` (square brackets, which make
    an interval for a number), and ``is`` or ``is not`` for a bare name, with nothing on the right.
    """

    left: str
    relation: str
    right: tuple[str, ...] = ()


@dataclass(frozen=True)
class Query:
    """A probability has ``event``; an expectation has ``powers``, pairs of a name and an exponent."""

    event: tuple[Condition, ...]
    powers: tuple[tuple[str, int], ...]
    given: tuple[Condition, ...]


@dataclass(frozen=True)
class _Token:
    kind: str  # "bare", "quoted", "end", or the mark itself.
    text: str
    start: int


def _tokens(text: str) -> list[_Token]:
    tokens: list[_Token] = []
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match[0]
        if kind == "mark" or word.lower() in _SYNONYMS:
            kind = _SYNONYMS.get(word.lower(), word)
        if kind == "bare" and tokens and tokens[-1].kind == "bare":
            # Names and values may hold spaces.
            start = tokens.pop().start
            tokens.append(_Token(kind, text[start : match.end()], start))
        else:
            tokens.append(_Token(kind, word[1:-1] if kind == "quoted" else word, match.start()))
    return [*tokens, _Token("end", "", len(text))]


class _Parser:
    def __init__(self, text: str) -> None:
        self._ahead = _tokens(text)[::-1]

    def _take(self, *kinds: str) -> _Token | None:
        return self._ahead.pop() if self._ahead[-1].kind in kinds else None

    def _fail(self, wanted: str) -> NoReturn:
        token = self._ahead[-1]
        found = "the end" if token.kind == "end" else f"{token.text!r} at character {token.start + 1}"
        hint = "for alternatives write x in {a, b}" if token.kind == "or" else f"queries look like {EXAMPLES}"
        raise QueryError(f"in the query, expected {wanted} but found {found}; {hint}")

    def _need(self, wanted: str, *kinds: str) -> _Token:
        return self._take(*kinds) or self._fail(wanted)

    def _word(self) -> str:
        return self._need("a name or a value (quote one that holds symbols)", "bare", "quoted").text

    def query(self) -> Query:
        kind = self._ahead[-1].text.lower()
        if kind not in ("p", "pr", "prob", "e"):
            self._fail("P or E")
        self._ahead.pop()
        closer = _CLOSERS[self._need("an opening bracket", *_CLOSERS).kind]
        event, powers = ((), self._powers()) if kind == "e" else (self._conditions(), ())
        given = self._conditions() if self._take("|") else ()
        self._need(repr(closer), closer)
        self._need("the end", "end")
        return Query(event, powers, given)

    def _powers(self) -> tuple[tuple[str, int], ...]:
        powers: list[tuple[str, int]] = []
        while not powers or self._take("*"):
            name, exponent = self._word(), 1
            if self._take("^"):
                if not re.fullmatch("[1-9][0-9]?", self._ahead[-1].text):
                    self._fail("an exponent from 1 to 99")
                exponent = int(self._word())
            powers.append((name, exponent))
        return tuple(powers)

    def _conditions(self) -> tuple[Condition, ...]:
        conditions = self._condition()
        while self._take(","):
            conditions += self._condition()
        return tuple(conditions)

    def _condition(self) -> list[Condition]:
        if self._take("not"):
            return [Condition(self._word(), "is not")]
        left = self._word()
        if self._ahead[-1].kind in ("in", "not"):
            return [self._membership(left)]
        chain: list[Condition] = []
        while len(chain) < 2 and (relation := self._take(*_RELATIONS)):
            right = self._word()
            chain.append(Condition(left, relation.kind, (right,)))
            left = right
        return chain or [Condition(left, "is")]

    def _membership(self, name: str) -> Condition:
        negated = self._take("not")
        self._need("'in'", "in")
        opener = self._need("'{'", *_CLOSERS).kind
        values = [self._word()]
        while self._take(","):
            values.append(self._word())
        self._need(repr(_CLOSERS[opener]), _CLOSERS[opener])
        return Condition(name, "not in" if negated else "in[]" if opener == "[" else "in", tuple(values))


def parse_query(text: str) -> Query:
    """Parse a query, or raise `QueryError` saying where it goes wrong."""
    return _Parser(text).query()

"""An estimator's settings, from the words that name them on the command line."""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import credalpc
from credalpc.data.rows import listed
from credalpc.learn.base import Structure
from credalpc.tables.spelling import Names, number

_THESIS_NAMES = {"tree": "LearnSPN", "cdtree": "PerClass(LearnSPN)"}


def _key(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def _is_structure(name: str) -> bool:
    value = getattr(credalpc, name)
    return inspect.isclass(value) and issubclass(value, Structure)


def parse_structure(text: str) -> Any:
    """Read ``auto``, a name such as ``forest``, or a call such as ``PerClass(LearnSPN(min_rows=50))``.

    The text is parsed, never run: it may hold only structures and literal values.
    """
    if _key(text) == "auto":
        return "auto"
    source = _THESIS_NAMES.get(_key(text), re.sub(r"(?<=[A-Za-z])-(?=[A-Za-z])", "", text.strip()))
    return _parsed(_structure, source, f"the structure {text!r}")


def parse_training(text: str) -> Any:
    """Read ``auto``, ``none``, or a trainer such as ``em`` or ``Adam(epochs=10)``, with literal values."""
    if _key(text) in ("auto", "none"):
        return "auto" if _key(text) == "auto" else None
    return _parsed(_trainer, text.strip(), f"the training {text!r}")


def _parsed(build: Callable[[ast.Call], Any], source: str, what: str) -> Any:
    try:
        return build(_as_call(ast.parse(source, mode="eval").body))
    except (SyntaxError, TypeError, RecursionError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ValueError(f"cannot read {what}: {reason}") from None


def _as_call(node: ast.expr) -> ast.Call:
    return node if isinstance(node, ast.Call) else ast.Call(node, [], [])


def _trainer(call: ast.Call) -> Any:
    name = {"em": "EM", "adam": "Adam"}.get(_key(ast.unparse(call.func)))
    if name is None:
        raise TypeError("choose from auto, none, EM and Adam")
    return _called(name, call)


def _called(name: str, call: ast.Call) -> Any:
    keywords = {str(keyword.arg): _argument(keyword.value) for keyword in call.keywords}
    return getattr(credalpc, name)(*map(_argument, call.args), **keywords)


def _structure(call: ast.Call) -> Any:
    wanted = ast.unparse(call.func)
    for name in dir(credalpc):
        if _key(name) == _key(wanted) and _is_structure(name):
            return _called(name, call)
    known = ["auto", *filter(_is_structure, dir(credalpc))]
    raise ValueError(f"there is no structure {wanted!r}; choose from {', '.join(known)}")


def _argument(node: ast.expr) -> Any:
    if isinstance(node, ast.Call | ast.Name):
        return _structure(_as_call(node))
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise TypeError(f"{ast.unparse(node)} is not a plain value") from None


def find_value(text: str, values: Sequence[Any]) -> int | None:
    """The position of the class or category that a user's text stands for, if exactly one does."""
    matches = Names([str(value) for value in values]).find(text)
    if not matches and (numeric := number(text)) is not None:
        matches = [index for index, value in enumerate(values) if value == numeric]
    return matches[0] if len(matches) == 1 else None


def parse_costs(entries: Sequence[str], classes: Sequence[Any]) -> dict[tuple[Any, Any], float] | None:
    """Read entries of the form ``TRUE:DECIDED=COST``."""
    costs = {}
    for entry in entries:
        match = re.fullmatch(r"(.+)[=:,]([^=:,]+)", entry)
        cost = number(match[2]) if match else None
        if match is None or cost is None:
            raise ValueError(f"--cost takes TRUE:DECIDED=COST, such as bad:good=5, not {entry!r}")
        # A label may itself hold a colon, so try each place.
        cuts = [(match[1][: cut.start()], match[1][cut.end() :]) for cut in re.finditer("[:,]|->", match[1])]
        for true, decided in ((find_value(a, classes), find_value(b, classes)) for a, b in cuts):
            if true is not None and decided is not None:
                costs[classes[true], classes[decided]] = cost
                break
        else:
            raise ValueError(f"--cost {entry!r} must name two of the classes {listed(classes)}")
    return costs or None


def parse_epsilon(
    epsilon: float | None, coverage: float | None, per_class: bool, max_error: float | None, confidence: float
) -> Any:
    """The classifier's ``epsilon``: a number, a guarantee or ``"auto"``."""
    if sum(choice is not None for choice in (epsilon, coverage, max_error)) > 1:
        raise ValueError("give only one of --epsilon, --coverage and --max-error")
    if coverage is not None:
        return credalpc.Coverage(coverage, per_class=per_class)
    if per_class:
        raise ValueError("--per-class needs --coverage")
    if max_error is not None:
        return credalpc.MaxError(max_error, confidence=confidence)
    return "auto" if epsilon is None else epsilon

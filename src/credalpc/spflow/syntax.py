"""SPFlow's text and JSON, parsed to one flat list of records. Neither parser recurses."""

import json
import re
from typing import Any, NamedTuple

from credalpc.errors import CircuitError

_TOKEN = re.compile(
    r"""\s*(?:
        (?P<leaf>(?P<family>[A-Za-z]\w*)\((?P<variable>[^|\s][^|\n]*)\|(?P<parameters>[^()]*)\))
      | (?P<weight>[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*\*
      | (?P<symbol>[()*+])
    )""",
    re.VERBOSE,
)
#: What may stand between brackets, with n for a node and w for a weight and its star.
_GROUP = re.compile(r"n(?:\*n)*|wn(?:\+wn)*")
_NUMPY_SCALAR = re.compile(r"np\.(?:float|int)\d+\(([^()]*)\)")
_BRACE_OR_STRING = re.compile(r'[{}]|"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_HISTOGRAM = ("breaks", "densities", "bin_repr_points")


class Record(NamedTuple):
    """One node as the file has it. Children are positions of earlier records; the root comes last."""

    family: str
    variable: str
    parameters: dict[str, Any]
    children: tuple[int, ...]
    where: str


def parse(text: str) -> list[Record]:
    """Parse either format."""
    return _parse_json(text) if text.lstrip().startswith("{") else _parse_text(text)


def _parse_text(text: str) -> list[Record]:
    text = _NUMPY_SCALAR.sub(r"\1", text).rstrip()
    records: list[Record] = []
    groups: list[list[tuple[str, Any]]] = [[]]
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None or (token["symbol"] == ")" and len(groups) == 1):
            raise CircuitError(f"unexpected {text[position : position + 30]!r} at character {position + 1}")
        position = token.end()
        where = f"ending at character {position}"
        if token["leaf"]:
            parameters = _leaf_parameters(token["family"], token["parameters"])
            records.append(Record(token["family"], token["variable"].strip(), parameters, (), where))
            groups[-1].append(("n", len(records) - 1))
        elif token["weight"]:
            # A plus sign that touches its weight is read as part of the number.
            if token["weight"].startswith("+") and groups[-1] and groups[-1][-1][0] == "n":
                groups[-1].append(("+", None))
            groups[-1].append(("w", token["weight"]))
        elif token["symbol"] == "(":
            groups.append([])
        elif token["symbol"] == ")":
            node = _close(groups.pop(), records, where)
            groups[-1].append(("n", node))
        else:
            groups[-1].append((token["symbol"], None))
    if len(groups) > 1 or not groups[0]:
        raise CircuitError("the text ends before the circuit does")
    _close(groups[0], records, "at the top")
    return records


def _leaf_parameters(family: str, text: str) -> dict[str, Any]:
    parts = text.split(";")
    if family == "Histogram":
        return dict(zip(_HISTOGRAM, parts, strict=False))
    return {name.strip(): value for name, _, value in (part.partition("=") for part in parts)}


def _close(items: list[tuple[str, Any]], records: list[Record], where: str) -> int:
    """Record the sum or product that a pair of brackets holds, and return its position."""
    if not _GROUP.fullmatch("".join(kind for kind, _ in items)):
        raise CircuitError(f"the brackets {where} hold neither a product nor a weighted sum")
    children: tuple[int, ...] = tuple(value for kind, value in items if kind == "n")
    weights = [value for kind, value in items if kind == "w"]
    if weights:
        records.append(Record("Sum", "", {"weights": weights}, children, where))
    elif len(children) > 1:
        records.append(Record("Product", "", {}, children, where))
    else:
        return children[0]
    return len(records) - 1


def _parse_json(text: str) -> list[Record]:
    objects = _flat_objects(text)
    nodes = [(position, *item) for position, entry in enumerate(objects) if (item := _node(entry, objects))]
    if not nodes or nodes[-1][0] != len(objects) - 1:
        raise CircuitError("the JSON does not describe an SPFlow node")
    # Until SPFlow assigns ids they are all 0, and say nothing about sharing.
    numbered = any(fields.get("id") for _, _, fields in nodes)
    records: list[Record] = []
    by_object: dict[int, int] = {}
    by_id: dict[str, int] = {}
    for position, family, fields in nodes:
        record = _record(family, fields, by_object)
        identity = repr(fields["id"]) if numbered and "id" in fields else f"object {position}"
        by_object[position] = first = by_id.setdefault(identity, len(records))
        if first == len(records):
            records.append(record)
        elif records[first] != record:
            raise CircuitError(f"two different nodes have the id {identity}")
    return records


def _flat_objects(text: str) -> list[dict[str, Any]]:
    """Decode each JSON object alone, innermost first, with ``{"at": position}`` for those inside it."""
    objects: list[dict[str, Any]] = []
    pieces: list[list[str]] = [[]]
    position = 0
    for token in _BRACE_OR_STRING.finditer(text):
        if token[0] not in "{}":
            continue
        pieces[-1].append(text[position : token.start()])
        position = token.end()
        if token[0] == "{":
            pieces.append([])
            continue
        if len(pieces) == 1:
            raise CircuitError(f"unexpected '}}' at character {position}")
        try:
            objects.append(json.loads("{" + "".join(pieces.pop()) + "}"))
        except (ValueError, RecursionError) as error:
            raise CircuitError(f"the object ending at character {position} is not valid JSON") from error
        pieces[-1].append(f'{{"at":{len(objects) - 1}}}')
    if len(pieces) > 1:
        raise CircuitError("the text ends before the circuit does")
    if len(pieces[0]) > 2 or text[position:].strip():
        raise CircuitError("more text follows the circuit")
    return objects


def _node(entry: dict[str, Any], objects: list[dict[str, Any]]) -> tuple[str, dict[str, Any]] | None:
    """Return the family and fields of an object of the form ``{family: {..., "scope": ...}}``."""
    if len(entry) == 1:
        ((family, inner),) = entry.items()
        if isinstance(inner, dict) and "scope" in objects[inner["at"]]:
            return family, objects[inner["at"]]
    return None


def _record(family: str, fields: dict[str, Any], by_object: dict[int, int]) -> Record:
    where = f"with id {fields.get('id')}"
    parameters = {name: value for name, value in fields.items() if name not in ("children", "scope")}
    if family in ("Sum", "Product"):
        try:
            children = tuple(by_object[child["at"]] for child in fields["children"])
        except (KeyError, TypeError):
            raise CircuitError(f"the children of the {family} {where} are not a list of nodes") from None
        return Record(family, "", parameters, children, where)
    match fields["scope"]:
        case [int(index)] if index >= 0:
            return Record(family, f"V{index}", parameters, (), where)
    raise CircuitError(f"the {family} {where} must have one variable as its scope, not {fields['scope']}")

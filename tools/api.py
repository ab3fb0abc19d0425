"""Write docs/api.md from the docstrings. Usage, from the root of the repository: python -m tools.api"""

import inspect
import re
import sys
import textwrap
from functools import cached_property
from pathlib import Path

import credalpc as cp

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"

_INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. Names are attributes of `credalpc`, except those marked
*not exported*, which you meet as base classes or results. A class also has the methods of the one it extends.
"""
#: Each section, and the modules of `credalpc` whose names it lists. The last takes all others.
_SECTIONS = {
    "Estimators": ("estimators", "evaluation", "data.schema"),
    "Structures": ("learn",),
    "Trainers": ("train",),
    "Nodes and leaves": ("model.nodes", "model.leaves", "data.variables"),
    "Factors and evidence": ("model.factors",),
    "Local sets": ("model.sets",),
    "Metrics": ("metrics",),
    "Plots": ("plots",),
    "Errors": ("errors",),
    "Circuits and files": ("",),
}
_NOT_EXPORTED = ("ColumnInfo", "Counterexample", "MostProbable", "Node", "Structure", "Term", "Trainer")
#: A method that takes or returns one of these serves the rest of the package, and not its users.
_INTERNAL = re.compile(
    r"\b(ClassQueries|Layout|Marginals|ModelFile|RegionGraph|Rows|Site|Table|TrainingSet)\b"
)
#: So do these, though their signatures do not show it.
_PLUMBING = re.compile(
    r"\w+\.(around|hold_out|input_units|updated)|Forest\.grow|GaussianMixture\..*|KernelForest\..*|Indicator\..*"
)
_LISTS = ("Parameters", "Attributes", "Returns", "Yields", "Raises")


def public_objects():
    """Every class and function on the page, by the name under which it is listed."""
    found = {}
    for name in cp.__all__:
        item = getattr(cp, name)
        if inspect.ismodule(item):
            own = {key: value for key, value in vars(item).items() if inspect.getmodule(value) is item}
            found |= {f"{name}.{key}": value for key, value in own.items() if not key.startswith("_")}
        else:
            found[name] = item
    scopes = [vars(module) for name, module in sys.modules.items() if name.startswith("credalpc.")]
    classes = [item for scope in scopes for item in scope.values() if inspect.isclass(item)]
    own = {item.__name__: item for item in classes if item.__module__.startswith("credalpc.")}
    return found | {name: own[name] for name in _NOT_EXPORTED}


def _function(member):
    """The function behind a method or a property, or None for any other attribute."""
    if isinstance(member, property | cached_property):
        return member.fget if isinstance(member, property) else member.func
    member = getattr(member, "__func__", member)
    return member if inspect.isfunction(member) else None


def public_members(item):
    """The methods and properties that this package gives a class, in the order of the source."""
    bases = [base for base in getattr(item, "__mro__", ()) if base.__module__.startswith("credalpc")]
    names = [name for base in bases for name in vars(base) if not name.startswith("_")]
    members = {name: inspect.getattr_static(item, name) for name in names}
    return {name: member for name, member in members.items() if _function(member)}


def _signature(function):
    """The parameters and their defaults. Docstrings say more about types than the annotations do."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    return re.sub(r"<function .*?>", "...", str(inspect.Signature(bare)))


def _items(body):
    """A NumPy list of names, each with an optional type and indented text, as Markdown; then any prose below it."""
    listed, *prose = re.split(r"\n\n(?=\S)", body.strip())
    for item in re.split(r"\n(?=\S)", listed):
        head, _, text = item.partition("\n")
        name, _, kind = head.partition(" : ")
        yield f"- ``{name}``" + f" ({kind})" * bool(kind) + f": {' '.join(text.split())}" * bool(text)
    yield from (f"\n{paragraph}" for paragraph in prose)


def markdown(docstring, linked=()):
    """A NumPy docstring as Markdown, in which a `name` among ``linked`` leads to its heading."""
    summary, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", docstring, flags=re.M)
    parts = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        parts += [f"{title}:", "\n".join(_items(body)) if title in _LISTS else body.strip()]

    def code(match):
        name = match[2].removeprefix("credalpc.")
        return f"[`{name}`](#{_anchor(name)})" if match[1] == "`" and name in linked else f"`{match[2]}`"

    return re.sub(r"(``?)([^`]+)\1", code, "\n\n".join(parts))


def _anchor(name):
    return name.lower().replace(".", "")


def _call(name, function):
    lines = textwrap.wrap(name + _signature(function), 110, subsequent_indent="    ", break_on_hyphens=False)
    return "```text\n{}\n```".format("\n".join(lines))


def _entry(name, item, objects):
    """The paragraphs on one class or function."""
    yield f"### {name}"
    bases = {
        key: base for base in getattr(item, "__mro__", ())[1:] for key in objects if objects[key] is base
    }
    if name in _NOT_EXPORTED:
        yield "*Not exported.*"
    elif not (inspect.isclass(item) and issubclass(item, Exception)):
        yield _call(name, item)
    yield markdown(inspect.getdoc(item), objects)
    if bases:
        yield markdown(f"Extends `{next(iter(bases))}`.", objects)
    for key, member in public_members(item).items():
        function = _function(member)
        internal = _INTERNAL.search(str(function.__annotations__)) or _PLUMBING.fullmatch(f"{name}.{key}")
        if internal or any(hasattr(base, key) for base in bases.values()):
            continue
        call = "" if isinstance(member, property | cached_property) else _signature(function)
        yield f"#### `{name.rpartition('.')[2]}.{key}{call}`"
        yield markdown(inspect.getdoc(getattr(item, key)) or "", objects)


def _section(item):
    module = item.__module__.removeprefix("credalpc.")
    return next(title for title, modules in _SECTIONS.items() if module.startswith(modules))


def page():
    """The text of the whole reference."""
    objects = public_objects()
    contents, paragraphs = ["| Section | Names |", "|---|---|"], []
    for title in _SECTIONS:
        names = sorted((name for name in objects if _section(objects[name]) == title), key=str.lower)
        contents.append(f"| {title} | {markdown(', '.join(f'`{name}`' for name in names), objects)} |")
        paragraphs.append(f"## {title}")
        if title.lower() in cp.__all__:
            paragraphs.append(markdown(inspect.getdoc(getattr(cp, title.lower())), objects))
        paragraphs += [paragraph for name in names for paragraph in _entry(name, objects[name], objects)]
    return "\n".join([_INTRODUCTION, *contents, "", "\n\n".join(paragraphs), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""An evaluation as one self-contained HTML page, with no scripts and nothing to fetch."""

import base64
import io
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from credalpc import plots
from credalpc.evaluation import Evaluation, readable

_HEADLINES = ("decided", "decided_accuracy", "accuracy", "coverage")
_MOST_CLASSES = 30

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2937; background: white;
       max-width: 1080px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { margin-bottom: 0; font-size: 1.7rem; }
h2 { margin: 2.2rem 0 .3rem; font-size: 1.15rem; }
p { margin: .3rem 0 .8rem; color: #4b5563; }
.grid { display: grid; gap: 0 2.5rem;
        grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); }
.grid section { display: flex; flex-direction: column; }
.grid img { width: 100%; margin-top: auto; }
.headlines { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fit, minmax(9.5rem, 1fr)); }
.headlines div { background: #f3f4f6; border-radius: .5rem; padding: .8rem 1rem; }
.headlines b { display: block; font-size: 1.8rem; color: #1f6fb2; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .8rem; border-bottom: 1px solid #e5e7eb; text-align: left; vertical-align: top; }
.number { text-align: right; }
.right { background: #dbeafe; }
.wrong { background: #fdebd0; }
.deferred { background: #f3f4f6; }
.zero { color: #9ca3af; }
.sentence { min-width: 22rem; }
"""


def _cell(text: object, style: str = "", tag: str = "td") -> str:
    return f'<{tag} class="{style}">{escape(str(text))}</{tag}>'


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join(f"<tr>{''.join(row)}</tr>\n" for row in rows)
    head = f"<thead><tr>{''.join(header)}</tr></thead>"
    return f'<div class="scroll"><table>{head}<tbody>{body}</tbody></table></div>'


def _section(title: str, text: str, content: str) -> str:
    return f"<section><h2>{title}</h2><p>{text}</p>{content}</section>\n"


def _chart(title: str, text: str, plot: Callable[..., Any], *arguments: Any, **options: Any) -> str:
    figure, image = Figure(figsize=(5.6, 3.6), layout="constrained"), io.BytesIO()
    plot(*arguments, ax=figure.subplots(), **options)
    figure.savefig(image, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return _section(title, text, f'<img alt="Chart: {title}" src="{source}">')


def _charts(result: Evaluation) -> str:
    correct, robustness = result.correct, result.decisions["robustness"]
    charts = [
        _chart(
            "Accuracy and share kept against robustness",
            "Robustness is how much the model's weights may be disturbed before a prediction is in doubt. "
            "A higher threshold keeps fewer rows, which should be right more often. "
            "Epsilon is the threshold below which the model defers.",
            plots.RobustnessCurveDisplay.from_predictions,
            correct,
            robustness,
            epsilon=result.epsilon,
        ),
        _chart(
            "Risk and coverage",
            "The error when only the surest rows are answered. Lower is better. "
            "Where the two curves agree, robustness ranks errors no better than plain probability. "
            "All four charts include the rows deferred as novel, which can look very sure.",
            plots.RiskCoverageDisplay.from_predictions,
            correct,
            robustness,
            result.decisions["probability"],
        ),
        _chart(
            "Robustness of right and wrong rows",
            "The less the two overlap, the more errors a threshold can catch.",
            plots.RobustnessDistributionDisplay.from_predictions,
            correct,
            robustness,
        ),
        _chart(
            "Coverage and set sizes",
            "A row's set holds the classes that cannot be ruled out. With several, the row is deferred.",
            plots.SetSizeDisplay.from_predictions,
            result.truth,
            result.sets,
            result.classes,
        ),
    ]
    return f'<div class="grid">{"".join(charts)}</div>'


def _confusion(result: Evaluation) -> str:
    labels, counts = result.confusion()
    matches = np.array([[label == other for other in result.classes] for label in labels])
    if len(result.classes) > _MOST_CLASSES:
        decided, names = counts[:, :-2], ["right", "wrong"]
        counts = np.column_stack(
            [(decided * matches).sum(axis=1), (decided * ~matches).sum(axis=1), counts[:, -2:]]
        )
        matches = np.tile([True, False], (len(labels), 1))
    else:
        names = list(result.classes)
    rows = []
    for label, row, same in zip(labels, counts, matches, strict=True):
        styles = [*np.where(same, "right", "wrong"), "deferred", "deferred"]
        cells = (
            _cell(f"{n:,}", f"number {style if n else 'zero'}") for n, style in zip(row, styles, strict=True)
        )
        rows.append([_cell(label, tag="th"), *cells])
    header = [_cell(name, "number", "th") for name in [*names, "deferred: ambiguous", "deferred: novel"]]
    text = "A row for each true class, a column for each decision. A novel row is unlike the training rows."
    return _section("Decisions and deferrals", text, _table([_cell("true class", tag="th"), *header], rows))


def _weakest(result: Evaluation, numbers: Sequence[int]) -> str:
    rows = [
        [
            _cell(numbers[row], "number"),
            _cell(result.truth[row]),
            _cell(why.prediction, "right" if result.correct[row] else "wrong"),
            _cell(f"{why.robustness:.2g}", "number"),
            _cell(why, "sentence"),
        ]
        for row, why in result.weakest.items()
    ]
    header = [_cell(name, tag="th") for name in ("row", "true class", "prediction", "robustness", "why")]
    text = "These predictions are the easiest to overturn. A blue one is right, and an orange one wrong."
    return _section("The least robust rows", text, _table(header, rows))


def html_report(result: Evaluation, title: str, subtitle: str = "", numbers: Any = None) -> str:
    """The page's text. ``numbers`` says what to call each row; by default its position from 1."""
    measures = readable(result.summary())
    headlines = "".join(
        f"<div><b>{measures[name][1]}</b>{measures[name][0]}</div>" for name in _HEADLINES if name in measures
    )
    listed = ([_cell(name), _cell(value, "number")] for name, value in measures.values())
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body>",
        f'<h1>{escape(title)}</h1><p>{escape(subtitle)}</p><div class="headlines">{headlines}</div>',
        _charts(result),
        _confusion(result),
        _weakest(result, range(1, len(result.truth) + 1) if numbers is None else numbers),
        _section(
            "All measures",
            "u65 scores a single right class 1, a pair that holds the true class 0.65, and a miss 0.",
            _table([_cell("measure", tag="th"), _cell("value", "number", "th")], listed),
        ),
        "</body></html>\n",
    ]
    return "\n".join(parts)

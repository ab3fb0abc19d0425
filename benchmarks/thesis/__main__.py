"""Run the experiments of Centen's thesis and those that it proposes, print their tables and draw their figures.

Usage, from the root of the repository: python -m benchmarks.thesis DATA_FOLDER
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from joblib import Parallel, delayed

import credalpc as cp
from benchmarks.tables import THESIS
from benchmarks.thesis import figures, proposals, ranking, structures, summaries, windows
from benchmarks.thesis.trial import Trial
from tools import png


class Part(NamedTuple):
    """An experiment: its tables, and what yields its records, its titled summaries and its named figures."""

    tables: tuple[str, ...]
    run: Callable
    summarise: Callable
    draw: Callable = lambda records: ()


PARTS = {
    "sizes": Part(THESIS, structures.sizes, summaries.sizes),
    "filters": Part(THESIS, structures.filters, summaries.filters, figures.filters),
    "losses": Part(THESIS, structures.losses, summaries.losses),
    "windows": Part(THESIS, windows.windows, summaries.windows, figures.windows),
    "ranking": Part(THESIS, ranking.ranking, summaries.ranking, figures.ranking),
    "signed": Part(THESIS, proposals.signed, summaries.signed),
    "images": Part(("mnist",), proposals.images, summaries.images),
    "discrete": Part(proposals.CATEGORY_TABLES, proposals.discrete, summaries.discrete),
}
TABLES = list(dict.fromkeys(table for part in PARTS.values() for table in part.tables))


def run_trial(folder, table, seed, parts):
    """The records of those parts that apply to a table, by part. They share the models that they fit."""
    trial, label = Trial(folder, table, seed), {"table": table, "seed": seed}
    with warnings.catch_warnings(action="ignore", category=cp.UnseenCategoryWarning):
        return {
            name: [label | record for record in PARTS[name].run(trial)]
            for name in parts
            if table in PARTS[name].tables
        }


def run(arguments):
    """The records of all trials, by part."""
    trials = Parallel(arguments.jobs, batch_size=1)(
        delayed(run_trial)(arguments.data, table, seed, arguments.parts)
        for table in arguments.tables
        for seed in range(arguments.seeds)
    )
    return {name: [record for trial in trials for record in trial.get(name, ())] for name in arguments.parts}


def report(name, records, folder):
    for title, table in PARTS[name].summarise(records):
        print(f"{title}\n\n{summaries.as_markdown(table)}\n")
    for title, figure in PARTS[name].draw(records):
        png.save(figure, folder / f"thesis-{title}.png")


def parse(argv):
    parser = argparse.ArgumentParser("python -m benchmarks.thesis", description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("data", nargs="?", type=Path, help="a folder with tables/*.csv and mnist.npz")
    source.add_argument("--redraw", action="store_true", help="report the saved results, and run nothing")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=-1, help="processes; by default one for each core")
    parser.add_argument(
        "--results", type=Path, default=Path("build/thesis.json"), help="where records are kept"
    )
    parser.add_argument("--figures", type=Path, default=Path("build/thesis"), help="the folder to draw in")
    return parser.parse_args(argv)


def main(argv=None):
    start, arguments = time.perf_counter(), parse(argv)
    for folder in (arguments.results.parent, arguments.figures):
        folder.mkdir(parents=True, exist_ok=True)
    if not arguments.redraw:
        arguments.results.write_text(json.dumps(run(arguments)))
    for name, saved in json.loads(arguments.results.read_text()).items():
        records = [record for record in saved if record["table"] in arguments.tables]
        if records and name in arguments.parts:
            report(name, pd.DataFrame(records), arguments.figures)
    print(f"Figures are in {arguments.figures}. This took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()

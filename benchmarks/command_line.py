"""Start-up time of the command line, and streaming `credalpc predict` against reading plus scoring.

python benchmarks/command_line.py DATA_FOLDER [--rows 10000000] [--table electricity] [--structure naive-bayes]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

IMPORTS = "import credalpc.cli.main, credalpc.estimators.classifier, credalpc.tables.scoring"
# The fastest plain way to do the job from Python, in pieces so that it fits in memory, and writing nothing.
BASELINE = """
import sys, time
import pandas as pd
import credalpc
model = credalpc.load(sys.argv[1])
model.decide(pd.read_csv(sys.argv[2], nrows=100, na_values="?"))
start, scoring = time.perf_counter(), 0.0
for frame in pd.read_csv(sys.argv[2], chunksize=1_000_000, na_values="?"):
    before = time.perf_counter()
    model.decide(frame)
    scoring += time.perf_counter() - before
print(time.perf_counter() - start - scoring, scoring)
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def python(*arguments):
    """Run Python in a new process. This one stays small, because a child's peak memory starts at its size."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(time.perf_counter() - start, usage.ru_maxrss * unit / 1e6, output)


def credalpc(*arguments):
    return python("-m", "credalpc", *arguments)


def repeat_rows(source, path, rows):
    header, *lines = (line + b"\n" for line in source.read_bytes().splitlines())
    with path.open("wb") as file:
        file.write(header)
        for start in range(0, rows, len(lines)):
            file.writelines(lines[: rows - start])


def show(name, value, target=""):
    print(f"{name:<52}{value:>12}   {target}", flush=True)


def start_up(model, table):
    def fastest(run, *arguments):
        return min(run(*arguments).seconds for _ in range(5))

    show("credalpc --help", f"{fastest(credalpc, '--help'):.2f} s")
    imports, predict = fastest(python, "-c", IMPORTS), fastest(credalpc, "predict", model, table)
    show("imports", f"{imports:.2f} s")
    show("predict on 1,000 rows, beyond its imports", f"{predict - imports:.2f} s", "target: at most 1 s")


def streaming(model, table, rows):
    reading, scoring = map(float, python("-c", BASELINE, model, table).output.split()[-2:])
    run = credalpc("predict", model, table, "-o", table.with_name("out.csv"))
    show(f"pandas.read_csv, {rows:,} rows, {table.stat().st_size / 1e6:,.0f} MB", f"{reading:.1f} s")
    show("decide on those rows", f"{scoring:.1f} s")
    show("credalpc predict, with start-up and writing", f"{run.seconds:.1f} s")
    show(
        "  against reading plus scoring", f"{run.seconds / (reading + scoring):.2f} x", "target: at most 1.5"
    )
    show("  peak memory", f"{run.megabytes:.0f} MB", "target: under 1,000 MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds tables/")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--table", default="electricity")
    # A quick model is the harder test: under a large forest, scoring hides reading and writing.
    parser.add_argument("--structure", default="naive-bayes")
    options = parser.parse_args()
    source = options.data / "tables" / f"{options.table}.csv"
    with tempfile.TemporaryDirectory() as folder:
        model, table = Path(folder, "model"), Path(folder, "rows.csv")
        credalpc("fit", source, "--target", "last", "--structure", options.structure, "-o", model)
        repeat_rows(source, table, 1000)
        start_up(model, table)
        repeat_rows(source, table, options.rows)
        streaming(model, table, options.rows)


if __name__ == "__main__":
    main()

"""Start-up time of the command line, and streaming `credalpc predict` against reading plus scoring.

python benchmarks/command_line.py DATA_FOLDER [--rows 10000000] [--default-rows 500000] [--table electricity]
"""

import argparse
import compileall
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# With as little garbage collection as the command has.
IMPORTS = """
import gc; gc.disable()
import credalpc.cli.main, credalpc.estimators.classifier, credalpc.tables.scoring
gc.freeze()
"""
# The job done from Python on the whole file in memory, with no start-up and writing nothing.
BASELINE = """
import sys, time
import pandas as pd
import pyarrow.csv
import credalpc
model, path = credalpc.load(sys.argv[1]), sys.argv[2]
model.decide(pd.read_csv(path, nrows=100, na_values="?"))

def timed(function):
    start = time.perf_counter()
    result = function()
    print(time.perf_counter() - start)
    return result

timed(lambda: pd.read_csv(path, na_values="?"))
missing = pyarrow.csv.ConvertOptions(null_values=["?"], strings_can_be_null=True)
frame = timed(lambda: pyarrow.csv.read_csv(path, convert_options=missing).to_pandas())
timed(lambda: model.decide(frame))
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
        return min(run(*arguments).seconds for _ in range(3))

    show("credalpc --help", f"{fastest(credalpc, '--help'):.2f} s")
    imports, predict = fastest(python, "-c", IMPORTS), fastest(credalpc, "predict", model, table)
    show("imports", f"{imports:.2f} s")
    show("predict on 1,000 rows, beyond its imports", f"{predict - imports:.2f} s", "target: at most 1 s")


def streaming(title, model, table, rows):
    pandas, arrow, scoring = map(float, python("-c", BASELINE, model, table).output.split()[-3:])
    run = credalpc("predict", model, table, "-o", table.with_name("out.csv"))
    print(f"\n{title}, {rows:,} rows, {table.stat().st_size / 1e6:,.0f} MB")
    show("pyarrow.csv.read_csv to a frame, on every core", f"{arrow:.1f} s")
    show("pandas.read_csv", f"{pandas:.1f} s")
    show("decide on that frame", f"{scoring:.1f} s")
    show("credalpc predict, with start-up and writing", f"{run.seconds:.1f} s")
    ratio = run.seconds / (min(pandas, arrow) + scoring)
    show("  against the faster reader plus decide", f"{ratio:.2f} x", "target: at most 1.5")
    show("  peak memory", f"{run.megabytes:.0f} MB", "target: under 1,000 MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds tables/")
    parser.add_argument("--table", default="electricity")
    # A quick model is the harder test: under a large one, scoring hides reading and writing.
    parser.add_argument("--rows", type=int, default=10_000_000, help="for naive Bayes; 0 skips it")
    parser.add_argument("--default-rows", type=int, default=500_000, help="for the default model; 0 skips it")
    options = parser.parse_args()
    source = options.data / "tables" / f"{options.table}.csv"
    # pip does this on installing, but not for an editable install.
    compileall.compile_dir(Path(importlib.util.find_spec("credalpc").origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        model, table = Path(folder, "model"), Path(folder, "rows.csv")
        if options.rows:
            credalpc("fit", source, "--target", "last", "--structure", "naive-bayes", "-o", model)
            repeat_rows(source, table, 1000)
            start_up(model, table)
            repeat_rows(source, table, options.rows)
            streaming("Naive Bayes", model, table, options.rows)
        if options.default_rows:
            header, *lines = source.read_bytes().splitlines(keepends=True)
            table.write_bytes(b"".join([header, *lines[:: len(lines) // 5000 + 1]]))
            credalpc("fit", table, "--target", "last", "-o", model)
            credalpc("predict", model, table)  # Compile before timing.
            repeat_rows(source, table, options.default_rows)
            streaming("The default model, fitted on up to 5,000 rows", model, table, options.default_rows)


if __name__ == "__main__":
    main()

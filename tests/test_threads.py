"""Sharing ranges of rows among threads."""

import math

import pytest
from forests import both, random_rows, random_trees
from numpy.testing import assert_array_equal

import credalpc as cp
from credalpc.engine import machine, threads


@pytest.mark.parametrize(
    ("quick", "count", "sizes"),
    [(math.inf, 50, [2, 8, 16, 16, 8]), (0, 7, [2, 2, 2, 1]), (0, 1, [1]), (0, 0, [])],
)
def test_ranges_grow_only_while_they_are_quick(quick, count, sizes, monkeypatch):
    monkeypatch.setattr(threads, "_QUICK_SECONDS", quick)
    found = []
    threads.parallel_ranges(lambda start, stop: found.append(stop - start), count, 2, 16, 1)
    assert found == sizes


def test_threads_take_each_row_once_and_pass_errors_on():
    rows = []
    threads.parallel_ranges(lambda start, stop: rows.extend(range(start, stop)), 1000, 2, 16, 3)
    assert sorted(rows) == list(range(1000))
    with pytest.raises(ZeroDivisionError):
        threads.parallel_ranges(lambda start, stop: 1 / (stop < 500), 1000, 2, 16, 3)


def test_chunks_change_no_bit(monkeypatch):
    pc, X = both(random_trees(1, depth=6))[0], random_rows(1, 700)
    credal = pc.credal(cp.Contamination(0.1))

    def answers():
        return pc.predict_proba(X, "y"), pc.robustness(X, "y"), *credal.log_likelihood(X)

    expected = answers()
    monkeypatch.setattr(machine, "_CHUNK_WORK", (1, 10**9))
    for found, whole in zip(answers(), expected, strict=True):
        assert_array_equal(found, whole)

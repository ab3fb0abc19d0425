from typing import NamedTuple

import pytest

from credalpc.cli.main import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run a command line in this process. It must succeed, unless ``fails`` is part of its one-line error."""

    def call(*arguments, fails=None):
        outcome = Outcome(run([str(argument) for argument in arguments]), *capsys.readouterr())
        if fails is None:
            assert outcome.status == 0, outcome.err
        else:
            *before, line = outcome.err.splitlines()
            assert outcome.status != 0
            assert line.startswith("error: ")
            assert fails in line
            assert all(other.startswith(("note: ", "warning: ", "Compiling")) for other in before)
        return outcome

    return call

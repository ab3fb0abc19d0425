import errno
import os
import subprocess
import sys

import pytest

from credalpc.errors import DataError
from credalpc.formats.atomic import atomic_write, check_output

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture
def old(tmp_path):
    (tmp_path / "model").write_bytes(b"old")
    return tmp_path / "model"


def write(path, contents=b"new"):
    with atomic_write(path) as file:
        file.write(contents)


def test_the_old_file_stays_until_the_end(old):
    with atomic_write(old) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert old.read_bytes() == b"new"
    assert list(old.parent.iterdir()) == [old]


def test_an_interruption_leaves_no_trace(old):
    with pytest.raises(KeyboardInterrupt), atomic_write(old) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert old.read_bytes() == b"old"
    assert list(old.parent.iterdir()) == [old]


def test_a_full_disk_leaves_no_trace(old, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model"):
        write(old)
    assert old.read_bytes() == b"old"
    assert list(old.parent.iterdir()) == [old]


def test_a_sudden_death_leaves_the_old_file_whole(old):
    script = (
        "import os, sys\nfrom credalpc.formats.atomic import atomic_write\n"
        "with atomic_write(sys.argv[1]) as file: file.write(b'new'); file.flush(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, old], check=False).returncode == 9
    assert old.read_bytes() == b"old"


@posix
def test_permissions_are_those_of_a_plain_write(old):
    write(old.with_name("new"))
    assert old.with_name("new").stat().st_mode == old.stat().st_mode
    old.chmod(0o640)
    write(old)
    assert old.stat().st_mode & 0o777 == 0o640


@posix
def test_a_link_is_followed(old):
    link = old.with_name("latest")
    link.symlink_to(old)
    write(link)
    assert link.is_symlink()
    assert old.read_bytes() == b"new"


@posix
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write(tmp_path / "pipe")
    assert os.read(reader, 10) == b"new"
    os.close(reader)


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_never_an_output(old, link):
    link(old, old.with_name("link"))
    for output, source in [(old.with_name("link"), old), (old, old.with_name("link"))]:
        with pytest.raises(DataError, match="would overwrite the input"):
            check_output(output, ["-", old.with_name("absent"), source])
    with pytest.raises(DataError, match="no folder"):
        check_output(old.parent / "absent" / "out.csv", [])


@pytest.mark.parametrize(("stream", "call"), [("stdin", "Path(name), ['-']"), ("stdout", "None, [name]")])
def test_nor_is_a_file_that_the_shell_redirects(old, stream, call):
    script = (
        "import sys; from pathlib import Path; from credalpc.formats.atomic import check_output\n"
        f"name = sys.argv[1]; check_output({call})"
    )
    with old.open("a+b") as file:
        command = [sys.executable, "-c", script, old]
        outcome = subprocess.run(command, stderr=subprocess.PIPE, check=False, **{stream: file})
    assert b"would overwrite the input" in outcome.stderr


def test_an_error_names_the_destination(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        write(tmp_path / "absent" / "model")
    assert caught.value.filename == str(tmp_path / "absent" / "model")

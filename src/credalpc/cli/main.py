"""The ``credalpc`` program: its commands, and how it ends."""

import gc
import io
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer

from credalpc.cli.console import remark
from credalpc.cli.demo import demo
from credalpc.cli.evaluate import evaluate
from credalpc.cli.explain import explain
from credalpc.cli.fit import fit
from credalpc.cli.info import draw, info
from credalpc.cli.predict import predict
from credalpc.cli.query import query
from credalpc.formats.atomic import remove_drafts

_INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    # Typer ends quietly on a closed pipe, provided that it sees the failing write.
    result_callback=lambda *_, **__: sys.stdout.flush(),
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (demo, fit, predict, evaluate, explain, query, info, draw):
    app.command()(command)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Learn a classifier that knows when to defer, and query credal probabilistic circuits."""
    if version:
        from importlib import metadata

        print(f"credalpc {metadata.version('credalpc')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status. A user's mistake is reported in one line."""
    try:
        status = app(list(arguments), prog_name="credalpc", standalone_mode=False)
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} (see --help)", 2)
    except OSError as error:
        return _fail(
            f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
        )
    except (ValueError, ModuleNotFoundError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory")
    except KeyboardInterrupt:
        return _INTERRUPTED
    return int(status or 0)


def _fail(message: str, status: int = 1) -> int:
    remark(f"error: {' '.join(message.splitlines())}")
    return status


def _abandon() -> NoReturn:
    """End now, without waiting for threads that are still at work."""
    remove_drafts()
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # The progress bar may have hidden the cursor.
    os._exit(_INTERRUPTED)


def _bound_interrupts() -> None:
    """End the process soon after Ctrl-C even where Python cannot, such as inside the compiler."""
    listener, notifier = socket.socketpair()
    notifier.setblocking(False)
    signal.set_wakeup_fd(notifier.fileno())

    def watch() -> None:
        with listener, notifier:
            while listener.recv(1) != bytes([signal.SIGINT]):
                pass
            time.sleep(1.0)
            _abandon()

    def on_unraisable(event: Any) -> None:
        # An interrupt inside one of the compiler's callbacks would be printed and then ignored.
        if event.exc_type is KeyboardInterrupt:
            _abandon()
        sys.__unraisablehook__(event)

    sys.unraisablehook = on_unraisable
    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    """The program's entry point."""
    # Searching all that the imports have made for garbage, again and again, takes a fifth of the start-up.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    _bound_interrupts()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    if status == _INTERRUPTED:
        _abandon()
    if status:
        with suppress(OSError):  # Output that could not be written would be tried again at exit, noisily.
            sys.stdout.close()
    gc.freeze()  # Collecting numba's and scikit-learn's objects one by one would only delay the exit.
    sys.exit(status)

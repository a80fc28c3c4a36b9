"""A lost standard output and an interrupt give the right exit code, and no traceback."""

import signal
import time

import pytest
import typer

from nbxtune.cli.outcome import reporting_errors
from tests.built import entry, store_of
from tests.support import COMMAND

INTERRUPT_AT_IMPORT = """
import os, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        os.kill(os.getpid(), {number})

sys.addaudithook(interrupt)
"""


@pytest.mark.parametrize(
    ("redirection", "arguments", "code"),
    [
        (">/dev/full", "show-store", 3),
        (">/dev/full", "show-store --json", 3),
        (">/dev/full", "export", 3),
        (">/dev/full", "--help", 3),
        (">/dev/full", "diff store empty", 3),
        (">/dev/full", "diff store absent --json", 2),
        (">/dev/full", "run false", 1),
        (">&-", "export", 0),
        (">&-", "--version", 0),
        ("<&- >&- 2>&-", "run false", 1),
        ("2>/dev/full", "show-store --no-such-flag", 2),
        ("2>&-", "diff store absent", 2),
    ],
)
def test_output_that_is_full_or_closed(project, redirection, arguments, code):
    store_of(project.store, entry(1))
    (project.folder / "empty").mkdir()
    shell = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND]
    ran = project.run(*arguments.split(), command=shell, expect=code)
    assert code != 3 or "Cannot write to standard output: No space left" in ran.err


def test_a_reader_that_stops_reading_changes_nothing(project):
    store_of(project.store, entry(1))
    process = project.start("show-store", "--json")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize(
    ("module", "number"),
    [
        ("signal", signal.SIGINT),
        ("typer", signal.SIGINT),
        ("typer", signal.SIGTERM),
        ("nbxtune.model.errors", signal.SIGINT),
        ("pydantic", signal.SIGINT),
    ],
)
def test_an_interrupt_among_the_imports(project, module, number):
    environment = project.at_startup(INTERRUPT_AT_IMPORT.format(module=module, number=int(number)))
    project.run("plan", "sound.yaml", env=environment, expect=130)


def in_a_finalizer():
    type("Doomed", (), {"__del__": lambda _: signal.raise_signal(signal.SIGINT)})()
    time.sleep(10)


def wrapped_by_a_library():
    raise RuntimeError("cannot build the class") from KeyboardInterrupt()


@pytest.mark.parametrize("work", [in_a_finalizer, wrapped_by_a_library])
def test_an_interrupt_that_python_would_drop_or_wrap(work, capsys):
    with pytest.raises(typer.Exit) as ending, reporting_errors(as_json=False):
        work()
    assert (ending.value.exit_code, capsys.readouterr().err) == (130, "error: interrupted\n")

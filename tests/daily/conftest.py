import signal

import pytest
from typer.testing import CliRunner

from nbxtune.cli.app import app
from tests.support import Ran


@pytest.fixture
def nbxtune(project, monkeypatch):
    """The real command, run in this process, for tests that would spend their time starting Python."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("NBXTUNE_STORE", str(project.store))

    def run(*arguments, expect=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        ran = Ran(result.exit_code, result.stdout, result.stderr, project.folder)
        assert ran.code == expect, ran.text
        return ran

    on_termination = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_termination)

import sys

import pytest

from gymreplay._cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `gymreplay ARGUMENTS` in this process, and gives its exit status and all it printed."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["gymreplay", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run

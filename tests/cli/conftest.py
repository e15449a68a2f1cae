import io
import json
import os
import sys
from dataclasses import dataclass
from uuid import uuid4

import pytest

from tests.support.databases import execute
from toolwire.cli.app import main

NOTES = '''
from pathlib import Path


def note(text: str) -> str:
    """Write a note down."""
    with Path(__file__).with_name("notes.txt").open("a") as notes:
        notes.write(text + "\\n")
    return f"noted {text}"
'''


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOOLWIRE_DB", str(tmp_path / "threads.sqlite"))
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TOOLWIRE_DEBUG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def toolwire(monkeypatch, capsys):
    """Runs the command in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["toolwire", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def at(server):
    """The options that point a command at the loopback server."""
    return ["--base-url", server.url, "--model", "m"]


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, monkeypatch):
    """An empty database, which commands use by default."""
    if request.param == "postgres":
        url = os.environ.get("TOOLWIRE_TEST_POSTGRES_URL") or pytest.skip("needs TOOLWIRE_TEST_POSTGRES_URL")
        schema = f"test_{uuid4().hex}"
        execute(url, f"CREATE SCHEMA {schema}")
        monkeypatch.setenv("TOOLWIRE_DB", f"{url}?options=-csearch_path%3D{schema}")
    return os.environ["TOOLWIRE_DB"]


@pytest.fixture
def notes(tmp_path):
    """A file of tools, and a way to see what really ran."""

    class Notes:
        tools = tmp_path / "note_tools.py"
        log = tmp_path / "notes.txt"

        def written(self):
            return self.log.read_text().splitlines() if self.log.exists() else []

    Notes.tools.write_text(NOTES)
    return Notes()

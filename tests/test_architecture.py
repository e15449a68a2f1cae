"""The layers of docs/architecture.md, and what stays unloaded."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from toolwire import InvalidToolCall, Reply, ToolCall
from toolwire.core.conversation import Origin

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "toolwire"
PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")
TABLE = PAGE.partition("## Layers")[2].partition("\n## ")[0]
LAYERS = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE)]
ALLOWED = {
    package: {name for above in LAYERS[: at + 1] for name in above}
    for at, layer in enumerate(LAYERS)
    for package in layer
}
WITHOUT_LANGCHAIN = ALLOWED["recording"]


def imports_of(package):
    """Each file of a package, with each dotted name that it imports."""
    for file in [*SOURCE.glob(f"{package}.py"), *SOURCE.glob(f"{package}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                origin = [node.module] if isinstance(node, ast.ImportFrom) else []
                yield from ((file.name, ".".join([*origin, name.name]).split(".")) for name in node.names)


def test_the_page_lists_every_package():
    assert set(ALLOWED) == {path.stem for path in SOURCE.glob("[a-z]*") if path.name != "py.typed"}


@pytest.mark.parametrize("package", ALLOWED)
def test_imports_go_only_up_the_layers(package):
    assert {name[1] for _, name in imports_of(package) if name[0] == "toolwire"} <= ALLOWED[package]


@pytest.mark.parametrize("package", ALLOWED)
def test_only_public_names_are_imported(package):
    assert not [name for _, name in imports_of(package) if any(re.match("_[a-zA-Z]", part) for part in name)]


def test_the_core_imports_no_langchain():
    users = {
        file
        for package in WITHOUT_LANGCHAIN
        for file, name in imports_of(package)
        if name[0].startswith("lang")
    }
    assert users == {"reply.py"}  # Only for a type.


def modules_needed_by(file):
    """Wherever the import stands: at the top, in a function, under TYPE_CHECKING or in `import_module`."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (name.value for name in node.args if isinstance(name, ast.Constant))


def test_there_is_no_import_circle():
    needs = {
        ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): set(
            modules_needed_by(file)
        )
        for file in SOURCE.rglob("*.py")
    }
    assert set(TopologicalSorter(needs).static_order()) >= set(needs)  # A circle raises CycleError.


@pytest.mark.parametrize(
    "code",
    [
        "import toolwire as t; t.to_openai([t.parse_stream(['Hi'], format='hermes').to_dict()], 'groq')",
        "from toolwire.cli.app import app; app(['--help'], standalone_mode=False)",
        "from toolwire.cli.app import app; app(['parse'], standalone_mode=False)",
    ],
)
def test_the_core_help_and_parse_load_no_langchain(code):
    script = f"{code}; import sys; print(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", script], input="Hi", capture_output=True, text=True, check=True
    )
    assert not [name for name in done.stderr.split() if name.startswith(("langchain", "langgraph", "openai"))]


def test_each_file_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", PAGE)
    assert [
        name for name in named if not any((base / name).exists() for base in (ROOT, SOURCE, SOURCE / "hooks"))
    ] == []


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("toolwire.conversation", "ToolCall"),
        ("toolwire.errors", "UsageError"),
        ("toolwire.events", "TextDelta"),
        ("toolwire.history.repair", "Repair"),
        ("toolwire.limits", "Limits"),
        ("toolwire.providers.description", "Provider"),
        ("toolwire.reply", "Reply"),
        ("toolwire.wire.calls", "InvalidToolCall"),
        ("toolwire.wire.pairing", "Repair"),
    ],
)
def test_a_stored_name_opens_in_a_process_that_has_not_imported_toolwire(module, name):
    found = f"pickle.loads(b'c{module}\\n{name}\\n.')"
    script = f"import pickle; found = {found}; import toolwire; print(found is toolwire.{name})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_a_reply_is_stored_under_the_names_that_users_have_allowed():
    reply = Reply(
        tool_calls=[ToolCall("a", "find", {}, [])],
        invalid_tool_calls=[InvalidToolCall("b", "find", "{", "cut")],
        origin=Origin("messages", "anthropic"),
    )
    allowed = [("toolwire.conversation", name) for name in ("ToolCall", "InvalidToolCall", "Origin")]
    serde = JsonPlusSerializer(allowed_msgpack_modules=[("toolwire.reply", "Reply"), *allowed])
    assert serde.loads_typed(serde.dumps_typed(reply)) == reply

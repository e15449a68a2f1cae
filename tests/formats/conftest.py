from dataclasses import dataclass

import pytest

from tests.support.requests import schemas_of
from toolwire.core.events import ReasoningDelta, TextDelta
from toolwire.formats.registry import resolve_format
from toolwire.formats.scanner import TextScanner

PROPERTIES = {
    "city": {"type": "string"},
    "note": {"type": "string"},
    "days": {"type": "integer"},
    "tags": {"type": "array"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
    "exact": {"type": "boolean"},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "now", "parameters": {"properties": {}}}},
]


@dataclass
class Scanned:
    content: str
    reasoning: str
    all_calls: list

    @property
    def calls(self):
        return [(call.name, call.args) for call in self.all_calls if call.args is not None]

    @property
    def invalid(self):
        return [call for call in self.all_calls if call.args is None]


def scan_chunks(format, chunks, finish="stop", tools=TOOLS, **settings):
    scanner = TextScanner(resolve_format(format), schemas_of(tools), **settings)
    events = [event for chunk in chunks for event in scanner.feed(chunk)] + scanner.end(finish)
    content = "".join(event.text for event in events if isinstance(event, TextDelta))
    reasoning = "".join(event.text for event in events if isinstance(event, ReasoningDelta))
    return Scanned(content, reasoning, scanner.calls)


@pytest.fixture(scope="session")
def tools():
    return TOOLS


@pytest.fixture(scope="session")
def scan_once():
    return scan_chunks


@pytest.fixture(scope="session")
def scan():
    """Scans a text whole, and checks that any size of chunk gives the same."""

    def scan(format, text, finish="stop", **settings):
        whole = scan_chunks(format, [text], finish, **settings)
        for size in (1, 2, 5):
            chunks = [text[at : at + size] for at in range(0, len(text), size)]
            assert scan_chunks(format, chunks, finish, **settings) == whole
        return whole

    return scan

"""Telling from a reply's text which format its calls are in."""

from toolwire.core.events import TextDelta
from toolwire.formats.blocks import Schemas
from toolwire.formats.description import Format
from toolwire.formats.registry import format_names, resolve_format
from toolwire.formats.scanner import TextScanner
from toolwire.formats.writing import PastCall, write_calls


def detect_format(text: str, schemas: Schemas) -> Format | None:
    """The format in which `text` holds a call to one of the tools; None if there is none.

    Several formats may read the same text. The best one finds the most calls, then leaves the least text
    over, and then writes those calls most like `text` does.
    """
    scores: dict[Format, tuple[int, ...]] = {}
    for format in map(resolve_format, format_names()):
        scanner = TextScanner(format, schemas, leaked=True)
        events = scanner.feed(text) + scanner.end("stop")
        calls = [PastCall(call.name, call.args, call.id) for call in scanner.calls if call.args is not None]
        if calls:
            left_over = sum(len(event.text) for event in events if isinstance(event, TextDelta))
            written_calls = write_calls(format, calls, defused=False)
            is_alike = "".join(written_calls.split()) in "".join(text.split())
            scores[format] = (len(calls), -left_over, is_alike, written_calls in text)
    return max(scores, key=scores.__getitem__, default=None)

"""A call whose arguments the server's parser has left in its name."""

import re
from collections.abc import Mapping
from typing import Any

from toolwire.core.conversation import ToolCall
from toolwire.formats.registry import resolve_format
from toolwire.formats.scanner import TextScanner

_NAME_AND_MORE = re.compile(r"\s*[\w.-]+>?\s*[<\[({]")
# The markup that the parser took off: stock<arg_key>..., stock(item=...), stock[ARGS]{...}
_FRAMES = (
    ("glm", "<tool_call>{}</tool_call>"),
    ("mistral", "[TOOL_CALLS]{}"),
    ("qwen-xml", "<tool_call><function={}</function></tool_call>"),
)


def take_arguments_from_name(call: ToolCall, schemas: Mapping[str, Any]) -> None:
    """Mend the call, if its name is one whole call to a bound tool and it has no other arguments."""
    for format, frame in _FRAMES if not call.args and _NAME_AND_MORE.match(call.name) else ():
        scanner = TextScanner(resolve_format(format), dict(schemas), leaked=True)
        scanner.feed(frame.format(call.name))
        scanner.end()
        found = scanner.calls[0] if len(scanner.calls) == 1 else None
        # A repair could supply an end that the name lacks. Only the syntax may be another.
        is_whole = found and call.name.strip() in found.raw and all("Python" in r for r in found.repairs)
        if found and is_whole and found.args is not None:
            call.name, call.args = found.name, found.args
            call.repairs += ("took the arguments that the server left in the name",)
            return

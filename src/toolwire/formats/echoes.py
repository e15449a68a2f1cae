"""Whether a call in a model's text is only repeated from what it was shown, such as a web page."""

import base64
import html
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from toolwire.core.conversation import Media, Message, Opaque, to_json
from toolwire.formats.blocks import ScannedCall
from toolwire.formats.description import Format
from toolwire.formats.markers import lead

_ESCAPE = re.compile(r"\\++(?:u([0-9a-fA-F]{4})|[nrt])?")
# What a model changes as it copies: white space, the kind of quotation mark, and a block quote's marks.
_LAYOUT = re.compile(r"""(?m)^[ \t>]++|[\s"'\ud800-\udfff\U00010000-\U0010ffff]""")
_TEXT_TYPE = re.compile(r"text/|json|xml|yaml|markdown")


class Echoes:
    """Looks for calls in a history. It is read only once the model has written a call as text."""

    def __init__(self, history: Sequence[Message] = ()) -> None:
        self._history = history
        self._plain: dict[int, str] = {}

    def is_from_data(self, call: ScannedCall, format: Format) -> bool:
        """Whether a tool's result or an attached document holds the call."""
        return self._holds(self._texts[0], call, format)

    def is_from_user(self, call: ScannedCall, format: Format) -> bool:
        """Whether the user's own words or the system prompt hold the call."""
        return self._holds(self._texts[1], call, format)

    @cached_property
    def _texts(self) -> tuple[list[str], list[str]]:
        data: list[str] = []
        typed: list[str] = []
        for message in self._history:
            is_result = message.role in ("tool", "function")
            if is_result or (message.role == "user" and len(message.parts) > 1):
                data.append(message.text)
            elif message.role != "assistant":
                typed.append(message.text)
            data += _attached(message)
        return data, typed

    def _holds(self, texts: list[str], call: ScannedCall, format: Format) -> bool:
        """Without a format's marker the text only describes a call, as a plan or an error's advice does."""
        named = [text for text in texts if call.name in text] if call.name else []
        if not named:
            return False
        written = _plain(call.raw)
        markers = {_plain(block.open or lead(block.forms[0].head)) for block in format.blocks}
        for text in named:
            if id(text) not in self._plain:
                self._plain[id(text)] = _plain(text)
            shown = self._plain[id(text)]
            if written in shown and (format.channels or "<|" in written or any(m in shown for m in markers)):
                return True
        return False


def _attached(message: Message) -> Iterator[str]:
    for part in message.parts:
        if type(part) is Opaque:
            yield to_json(part.value)
        elif type(part) is Media and part.kind == "file":
            if part.written and not part.url:
                yield to_json(part.written[1])
            elif (inline := part.inline()) and _TEXT_TYPE.search(inline[0]):
                with suppress(ValueError):
                    yield base64.b64decode(inline[1]).decode(errors="replace")


def _plain(text: str) -> str:
    """The text without the escapes of JSON and HTML, and without its layout."""
    unescaped = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else "", text)
    with suppress(ValueError):  # An entity's number may be too long to read.
        unescaped = html.unescape(unescaped)
    return _LAYOUT.sub("", unescaped)

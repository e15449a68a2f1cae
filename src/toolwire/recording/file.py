"""The file of a recording: one JSON object for each exchange with a server. Old files must keep opening."""

import codecs
import json
import re
import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, TextIO, cast

import msgspec

from toolwire.core.conversation import Json
from toolwire.core.errors import UsageError

MARK = "toolwire_recording"
VERSION = 2

_HAS_MARK = re.compile(rf'"{MARK}"\s*:\s*\d')
# What stands between two entries, in JSON lines and in one JSON array.
_BETWEEN_ENTRIES = re.compile(r"[\s,\[\]\ufeff]*")
_BLOCK_CHARS = 1 << 20
# A cut inside `false` or inside an escape such as `\u00e9` is noticed at most so far before the end.
_LONGEST_ATOM = 12


class Recorded(msgspec.Struct, omit_defaults=True):
    """One request and its raw reply. Format 1 has only the fields up to `broken`.

    Attributes:
        url: Without credentials or query.
        request: The JSON body that was sent. Headers are never kept.
        body: The reply as it came; bytes that are not UTF-8 stand as lone surrogates.
        broken: The connection broke at the end of `body`.
        time: When the request was sent, in UTC and ISO 8601.
        seconds: From then to the end of the reply.
        id: The gateway's id for its client's request, or else the server's id for this one.
        thread: The LangGraph thread that the request belongs to.
        attempt: Which request of its turn this is, from 1. 0 if that is not known.
        provider: Whose rules the request was fitted to.
        format: The text format in which the tools were written into the prompt.
        asked: The turn's `messages`, `tools` and `tool_choice` in the shape of chat completions, if toolwire
            has changed them on the way to `request`.
    """

    url: str
    request: Json
    status: int
    content_type: str
    body: str
    broken: bool = False
    time: str = ""
    seconds: float | None = None
    id: str = ""
    thread: str = ""
    attempt: int = 0
    provider: str = ""
    format: str = ""
    asked: Json | None = None


def is_recording(text: str) -> bool:
    return text.lstrip()[:1] in ("{", "[") and bool(_HAS_MARK.search(text))


def read_file(path: str | PathLike[str]) -> Iterator[tuple[int, Recorded]]:
    """Each exchange with the number of its line. Only one is in memory at a time."""
    try:
        with Path(path).open("rb") as file:
            # Unlike `open`, this reader takes a file that ends inside a character.
            yield from read_recording(cast("TextIO", codecs.getreader("utf-8-sig")(file)), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def read_recording(file: TextIO, name: str) -> Iterator[tuple[int, Recorded]]:
    """As `read_file`. Keys may be sorted or added, the entries may be one array, and the last may be cut."""
    is_empty = True
    for line, entry in _entries(file, name):
        version = entry.get(MARK) if isinstance(entry, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise UsageError(f"{name} has format {version}; upgrade toolwire to read it.")
        try:
            exchange = msgspec.convert(entry, Recorded)
        except msgspec.ValidationError as error:
            raise UsageError(f"{name}, line {line}: this is no exchange of a recording. {error}.") from None
        is_empty = False
        yield line, exchange
    if is_empty:
        raise UsageError(f"{name} is empty: it holds no whole exchange.")


def _entries(file: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    decoder, text, at, line, has_ended = json.JSONDecoder(), "", 0, 1, False
    while True:
        start = gap.end() if (gap := _BETWEEN_ENTRIES.match(text, at)) else at
        line, at = line + text.count("\n", at, start), start
        try:
            entry, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            is_cut = at == len(text) or _is_only_cut(text[at:].rstrip())
            if not is_cut:
                line += text.count("\n", at, getattr(error, "pos", at))
                raise UsageError(f"{name}, line {line}: this is not JSON, or is cut off.") from None
            if has_ended:
                if at < len(text):
                    warnings.warn(
                        f"{name}, line {line}: the last entry is cut off, and is left out.", stacklevel=1
                    )
                return
            # An entry that is longer than a block gets twice as much each time, so reading stays linear.
            more = file.read(max(_BLOCK_CHARS, len(text) - at))
            text, at, has_ended = text[at:] + more, 0, not more
            continue
        yield line, entry
        line, at = line + text.count("\n", at, end), end


def _is_only_cut(text: str) -> bool:
    """Whether this is the start of a JSON object, with nothing wrong but that it ends too soon."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        is_at_end = error.msg.startswith("Unterminated string") or error.pos >= len(text) - _LONGEST_ATOM
        return text.startswith("{") and is_at_end
    except RecursionError:
        return False
    return False

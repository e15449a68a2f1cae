"""The file of a recording: one JSON object for each exchange with a server. Old files must keep opening."""

import codecs
import json
import logging
import os
import re
import time
import warnings
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

import httpx
import httpx2
import msgspec

from toolwire.client.faults import hide, may_hold_any, secrets_among
from toolwire.client.http import NO_RESPONSE, as_builtin
from toolwire.client.target import public
from toolwire.core.arguments.reading import REPLAY_KEY
from toolwire.core.conversation import InvalidToolCall, Json, Message, Request, ToolCall, Tracking
from toolwire.core.errors import UsageError
from toolwire.core.history.repair import unsigned
from toolwire.core.protocols.chat import encode_messages
from toolwire.core.providers import UNKNOWN
from toolwire.core.tools import choice_dict, tool_dict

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
        status: The HTTP status, or 0 if no response came. `body` then names the error.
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

    @property
    def has_failed(self) -> bool:
        return self.status == NO_RESPONSE or self.status >= 300


def is_recording(text: str) -> bool:
    return text.lstrip()[:1] in ("{", "[") and bool(_HAS_MARK.search(text))


def read_file(path: str | PathLike[str]) -> Iterator[tuple[int, Recorded]]:
    """Each exchange with the number of its line. Only one is in memory at a time."""
    try:
        with Path(path).open("rb") as file:
            yield from read_recording(file, str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_recording(file: BinaryIO, name: str) -> Iterator[tuple[int, Recorded]]:
    """As `read_file`. Keys may be sorted or added, the entries may be one array, and the last may be cut."""
    try:
        # Unlike `open`, this reader takes a file that ends inside a character.
        yield from _exchanges(cast("TextIO", codecs.getreader("utf-8-sig")(file)), name)
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8. Save it as UTF-8.") from None


def _exchanges(file: TextIO, name: str) -> Iterator[tuple[int, Recorded]]:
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


# Writing a recording.

_logger = logging.getLogger("toolwire.recording")
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_OWNER_ONLY = 0o600


class Recorder:
    """Writes each exchange with one call to the system, so that threads and processes can share the file."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path = Path(path).absolute()
        try:
            self._append(b"")
            if self._path.is_file():
                self._path.chmod(_OWNER_ONLY)
                self._end_last_line()
        except OSError as error:
            raise UsageError(f"Cannot record to {path}: {error.strerror}.") from None

    def watch(self, response: Any, sent: Json, started_at: float, tracking: Tracking) -> None:
        """Write the exchange once the response is closed. `started_at` is a `time.time()`."""

        is_read = response.is_closed  # A mock transport's reply is in memory already.

        def save(raw: bytes, is_broken: bool) -> None:
            try:
                body = raw if is_read else _decoded(raw, response)
                self._append(_line(response, sent, body, is_broken, started_at, tracking))
            except Exception:  # The reply has arrived, and a full disk must not take it from its caller.
                _logger.exception("Could not write to the recording %s.", self._path)

        if is_read:
            save(response.content, False)
        else:
            response.stream = _Tee(response.stream, save)

    def _append(self, line: bytes) -> None:
        """The file is opened anew each time, so that it can be rotated."""
        file = os.open(self._path, _APPEND, _OWNER_ONLY)
        try:
            if os.write(file, line) < len(line):
                raise OSError("the disk is full")
        finally:
            os.close(file)

    def _end_last_line(self) -> None:
        """End a last line that a crash has cut off, so that the next entry starts on its own line."""
        with self._path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            last_byte = file.read()
        if last_byte not in (b"", b"\n"):
            self._append(b"\n")


def _line(
    response: Any, sent: Json, raw: bytes, is_broken: bool, started_at: float, tracking: Tracking
) -> bytes:
    request, headers = response.request, response.headers
    query = request.url.params.multi_items() if request.url.query else ()
    secrets = secrets_among([*request.headers.multi_items(), *query, *sent.items()])
    known = {
        "time": datetime.fromtimestamp(started_at, UTC).isoformat(timespec="milliseconds"),
        "id": tracking.id or headers.get("x-request-id") or headers.get("request-id"),
        "thread": tracking.thread,
        "attempt": tracking.attempt,
        "provider": tracking.provider,
        "format": tracking.format,
        "asked": tracking.was_changed and tracking.asked and _as_chat(tracking.asked),
    }
    fields = {
        MARK: VERSION,
        **{name: value for name, value in known.items() if value},
        "seconds": round(time.time() - started_at, 4),
        "url": public(str(request.url)),
        "status": response.status_code,
        "content_type": headers.get("content-type", ""),
        "broken": is_broken,
        "body": raw.decode(errors="surrogateescape"),
    }
    # The request is most of a line, and is JSON already. It can be copied in unless it has several lines.
    written = request.content
    if b"\n" not in written:
        pieces = [_encoded(fields)[:-1], b',"request":', written, b"}\n"]
        # Servers quote a key that they refuse, and a user may paste one. Few lines hold any, so look first.
        if not any(may_hold_any(piece, secrets) for piece in (pieces[0], written)):
            return b"".join(pieces)
    return _encoded(hide(fields | {"request": sent}, secrets)) + b"\n"


def _encoded(fields: Json) -> bytes:
    try:
        return msgspec.json.encode(fields, enc_hook=as_builtin)
    except UnicodeEncodeError:  # The reply was not UTF-8.
        return json.dumps(fields, default=as_builtin).encode()


def _as_chat(request: Request) -> Json:
    return {
        "messages": encode_messages(list(map(_portable, request.messages)), UNKNOWN),
        "tools": list(map(tool_dict, request.tools)),
        "tool_choice": choice_dict(request.tool_choice),
    }


def _portable(message: Message) -> Message:
    """Without signatures, and with each invalid call in the form that reads back as one."""
    if message.role != "assistant":
        return message
    parts = [
        ToolCall(part.id, part.name, {REPLAY_KEY: part.raw}) if type(part) is InvalidToolCall else part
        for part in message.parts
    ]
    return unsigned(replace(message, parts=parts))


def _decoded(raw: bytes, response: Any) -> bytes:
    if "content-encoding" not in response.headers:
        return raw
    return httpx2.Response(response.status_code, headers=dict(response.headers), content=raw).content


class _Tee(httpx2.SyncByteStream, httpx2.AsyncByteStream, httpx.SyncByteStream, httpx.AsyncByteStream):
    """Passes a body on, and keeps a copy. A user's client may be of either library."""

    def __init__(self, stream: Any, save: Callable[[bytes, bool], None]) -> None:
        self._stream = stream
        self._save = save
        self._pieces: list[bytes] = []
        self._is_broken = False

    def __iter__(self) -> Iterator[bytes]:
        try:
            for piece in self._stream:
                self._pieces.append(piece)
                yield piece
        except Exception:
            self._is_broken = True
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self._stream:
                self._pieces.append(piece)
                yield piece
        except Exception:
            self._is_broken = True
            raise

    def close(self) -> None:
        self._save(b"".join(self._pieces), self._is_broken)
        self._stream.close()

    async def aclose(self) -> None:
        self._save(b"".join(self._pieces), self._is_broken)
        await self._stream.aclose()

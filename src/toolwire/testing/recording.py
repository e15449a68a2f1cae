"""Save an endpoint's raw replies to a file, and serve them again with no network."""

import json
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from difflib import unified_diff
from itertools import islice
from os import PathLike
from typing import Any

import httpx2

from toolwire.client.http import NO_RESPONSE, ON_NO_RESPONSE, TRACKING
from toolwire.core.conversation import Request, Tracking
from toolwire.core.errors import UsageError
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.chat import CHAT
from toolwire.core.protocols.ollama import OLLAMA
from toolwire.core.providers import PROVIDERS
from toolwire.formats.registry import format_names
from toolwire.langchain.chat import ChatToolwire
from toolwire.recording.file import Recorded, Recorder, read_file
from toolwire.recording.turns import asked_in, described, key_of, request_in

_PATHS = tuple(protocol.path for protocol in PROTOCOLS.values())
_STARTED_AT = "toolwire_started_at"
_MOST_SHOWN_LINES = 30
_SHOWN_CHARS = 300


def record(path: str | PathLike[str], **client_settings: Any) -> httpx2.Client:
    """An `http_client=` for sync and async calls that appends each request and its reply to `path`.

    No key is written, and only its owner can read the file. It holds the whole conversation, so read it
    before you share it.
    """
    recorder = Recorder(path)

    def start(request: httpx2.Request) -> None:
        request.extensions[_STARTED_AT] = time.time()
        request.extensions[ON_NO_RESPONSE] = watch

    def watch(response: httpx2.Response) -> None:
        request = response.request
        if _asks_for_reply(request):
            tracking = request.extensions.get(TRACKING, Tracking())
            recorder.watch(response, json.loads(request.content), request.extensions[_STARTED_AT], tracking)

    return httpx2.Client(event_hooks={"request": [start], "response": [watch]}, **client_settings)


def replay(
    path: str | PathLike[str], *, strict: bool = True, id: str | None = None, **settings: Any
) -> ChatToolwire:
    """A model that gets the recorded replies, through the same code as live ones.

    Args:
        path: A file that `record` or `toolwire serve --record` wrote.
        strict: A request whose conversation or tools were not recorded raises `UsageError`, which shows the
            difference. If False, it gets the next reply in order.
        id: Replay only the exchanges of the request or the thread with this id.
        settings: Fields of `ChatToolwire`. Model, address, provider and format default to the recording's.
    """
    chosen = [(line, each) for line, each in read_file(path) if id is None or id in (each.id, each.thread)]
    if not chosen:
        raise UsageError(f"{path} has no exchange with the id or thread {id!r}.")
    player, first, last = _Player(chosen, str(path), is_strict=strict), chosen[0][1], chosen[-1][1]
    recorded: dict[str, Any] = {
        "model": first.request.get("model"),
        # With its protocol's path, unless the live model found out on the way that the server is Ollama.
        "base_url": first.url.removesuffix(CHAT.path) if last.url.endswith(OLLAMA.path) else first.url,
        "provider": first.provider if first.provider in PROVIDERS else None,
        "format": first.format if first.format in format_names() else None,
        "api_key": "none",
        "max_retries": player.most_repeats,
    }
    return ChatToolwire(
        **recorded | settings, http_client=httpx2.Client(transport=httpx2.MockTransport(player.serve))
    )


def _asks_for_reply(request: httpx2.Request) -> bool:
    return request.method == "POST" and request.url.path.endswith(_PATHS)


class _Player:
    """Gives each request the exchanges that were recorded for it, in their order."""

    def __init__(self, exchanges: list[tuple[int, Recorded]], name: str, *, is_strict: bool) -> None:
        self._name, self._is_strict, self._count = name, is_strict, len(exchanges)
        self._lock = threading.Lock()
        self._unplayed = OrderedDict(enumerate(exchange for _, exchange in exchanges))
        self._numbers: dict[bytes, deque[int]] = {}
        self._first_asked: dict[bytes, tuple[int, Request]] = {}
        self._last_played: dict[bytes, Recorded] = {}
        for number, (line, exchange) in enumerate(exchanges):
            asked = asked_in(exchange, f"{name}, line {line}")
            self._numbers.setdefault(key := key_of(asked), deque()).append(number)
            self._first_asked.setdefault(key, (line, asked))
        self.most_repeats = max(map(len, self._numbers.values())) - 1

    def serve(self, request: httpx2.Request) -> httpx2.Response:
        if not _asks_for_reply(request):
            return httpx2.Response(501)
        asked = request.extensions[TRACKING].asked
        key = key_of(asked)
        if key not in self._numbers:  # Format 1 has only the request as it was fitted to its server.
            key = key_of(request_in(json.loads(request.content)))
        if self._is_strict and key not in self._numbers:
            raise UsageError(self._difference(asked))
        with self._lock:
            exchange = self._take(key)
        if exchange is None:
            return httpx2.Response(410, json={"error": f"the recording has only {self._count} replies"})
        if exchange.status == NO_RESPONSE:
            name, _, message = exchange.body.partition(": ")
            raise (httpx2.ReadTimeout if "Timeout" in name else httpx2.ConnectError)(message)
        headers = {"content-type": exchange.content_type, "retry-after-ms": "1"}
        return httpx2.Response(exchange.status, headers=headers, content=_played(exchange))

    def _take(self, key: bytes) -> Recorded | None:
        numbers = self._numbers.get(key, deque())
        while numbers:
            if exchange := self._unplayed.pop(numbers.popleft(), None):
                self._last_played[key] = exchange
                return exchange
        # A retry that the live model did not make fails the same way, and takes no other request's reply.
        last = self._last_played.get(key)
        if last and (self._is_strict or last.broken or last.has_failed):
            return last
        return self._unplayed.popitem(last=False)[1] if self._unplayed else None

    def _difference(self, asked: Request) -> str:
        lines = described(asked)

        def distance(recorded: tuple[int, Request]) -> tuple[int, int]:
            recorded_lines = described(recorded[1])
            return -len(set(recorded_lines) & set(lines)), abs(len(recorded_lines) - len(lines))

        line, nearest = min(self._first_asked.values(), key=distance)
        diff = unified_diff(
            described(nearest), lines, f"recorded on line {line}", "asked now", n=1, lineterm=""
        )
        shown = "\n".join(text[:_SHOWN_CHARS] for text in islice(diff, _MOST_SHOWN_LINES))
        return (
            f"{self._name} does not have this request. Record it anew, or pass strict=False. "
            f"It differs from the nearest one so:\n{shown}"
        )


def _played(exchange: Recorded) -> Iterator[bytes]:
    yield exchange.body.encode(errors="surrogateescape")
    if exchange.broken:
        raise httpx2.ReadError("as recorded")

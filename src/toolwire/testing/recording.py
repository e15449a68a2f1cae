"""Save an endpoint's raw replies to a file, and serve them again with no network."""

import json
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import httpx2

from toolwire.client.secrets import hide, secrets_among
from toolwire.client.target import public
from toolwire.errors import UsageError
from toolwire.langchain.chat import ChatToolwire
from toolwire.protocols import PROTOCOLS
from toolwire.protocols.chat import CHAT
from toolwire.protocols.ollama import OLLAMA
from toolwire.protocols.recordings import Recorded, read_recording

_PATHS = tuple(protocol.path for protocol in PROTOCOLS.values())


def record(path: str | PathLike[str], **client_settings: Any) -> httpx2.Client:
    """An `http_client=` that appends each request and its reply to `path`. No key is written.

    The file holds the whole conversation, so read it before you share it.
    """
    writing = threading.Lock()
    try:
        Path(path).open("ab").close()
    except OSError as error:
        raise UsageError(f"Cannot record to {path}: {error.strerror}.") from None

    def ask_for_plain_bytes(request: httpx2.Request) -> None:
        request.headers["accept-encoding"] = "identity"

    def watch(response: httpx2.Response) -> None:
        def save(body: bytes, broken: bool) -> None:
            line = _line(response, body, broken)
            with writing, Path(path).open("ab") as file:
                file.write(line)

        if not response.request.url.path.endswith(_PATHS):
            return
        if response.is_closed:  # A mock transport's reply is in memory already.
            save(response.content, False)
        else:
            response.stream = _Tee(response.stream, lambda raw, broken: save(_decoded(raw, response), broken))

    return httpx2.Client(
        event_hooks={"request": [ask_for_plain_bytes], "response": [watch]}, **client_settings
    )


def replay(path: str | PathLike[str], **settings: Any) -> ChatToolwire:
    """A model that gets the recorded replies, through the same code as live ones.

    A request gets the reply that was recorded for its messages, or else the next in order.

    Args:
        path: A file that `record` wrote.
        settings: Fields of `ChatToolwire`. The model's name and address default to the recording's;
            give `format=` and `provider=` again if the recorded model had them.
    """
    try:
        exchanges = read_recording(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    player = _Player(exchanges)
    recorded: dict[str, Any] = {
        "model": exchanges[0].request.get("model"),
        "base_url": _address(exchanges),
        "api_key": "none",
        "max_retries": player.most_repeats,
    }
    return ChatToolwire(
        **recorded | settings, http_client=httpx2.Client(transport=httpx2.MockTransport(player.serve))
    )


def _address(exchanges: list[Recorded]) -> str:
    """With its protocol's path, unless the live model found out on the way that the server is Ollama."""
    first = exchanges[0].url
    return first.removesuffix(CHAT.path) if exchanges[-1].url.endswith(OLLAMA.path) else first


class _Player:
    def __init__(self, exchanges: list[Recorded]) -> None:
        self._count = len(exchanges)
        self._lock = threading.Lock()
        self._unplayed = OrderedDict(enumerate(exchanges))
        self._by_messages: dict[str, deque[int]] = defaultdict(deque)
        for number, exchange in self._unplayed.items():
            self._by_messages[_messages(exchange.request)].append(number)
        self._failures: dict[str, Recorded] = {}
        self.most_repeats = max(map(len, self._by_messages.values())) - 1

    def serve(self, request: httpx2.Request) -> httpx2.Response:
        if not request.url.path.endswith(_PATHS):
            return httpx2.Response(501)
        with self._lock:
            exchange = self._take(_messages(json.loads(request.content)))
        if exchange is None:
            return httpx2.Response(410, json={"error": f"the recording has only {self._count} replies"})
        headers = {"content-type": exchange.content_type, "retry-after-ms": "1"}
        return httpx2.Response(exchange.status, headers=headers, content=_played(exchange))

    def _take(self, messages: str) -> Recorded | None:
        numbers = self._by_messages[messages]
        while numbers:
            if exchange := self._unplayed.pop(numbers.popleft(), None):
                self._failures.pop(messages, None)
                if exchange.broken or exchange.status >= 400:
                    self._failures[messages] = exchange
                return exchange
        # A retry that the live model did not make fails the same way, and takes no other request's reply.
        if messages in self._failures:
            return self._failures[messages]
        return self._unplayed.popitem(last=False)[1] if self._unplayed else None


def _messages(request: dict[str, Any]) -> str:
    return json.dumps([request.get(key) for key in ("system", "messages", "input")], sort_keys=True)


def _played(exchange: Recorded) -> Iterator[bytes]:
    yield exchange.body.encode(errors="surrogateescape")
    if exchange.broken:
        raise httpx2.ReadError("as recorded")


def _decoded(raw: bytes, response: httpx2.Response) -> bytes:
    """Some proxies compress whatever the request asked for."""
    return httpx2.Response(response.status_code, headers=response.headers, content=raw).content


def _line(response: httpx2.Response, body: bytes, broken: bool) -> bytes:
    request = response.request
    sent = json.loads(request.content)
    secrets = secrets_among([*request.headers.items(), *request.url.params.multi_items(), *sent.items()])
    return Recorded(
        url=hide(public(str(request.url)), secrets),
        request=hide(sent, secrets),
        status=response.status_code,
        content_type=response.headers.get("content-type", ""),
        body=hide(body.decode(errors="surrogateescape"), secrets),  # Servers quote a key that they refuse.
        broken=broken,
    ).to_line()


class _Tee(httpx2.SyncByteStream):
    def __init__(self, stream: Any, save: Callable[[bytes, bool], None]) -> None:
        self._stream = stream
        self._save = save
        self._body = bytearray()
        self._broken = False

    def __iter__(self) -> Iterator[bytes]:
        try:
            for piece in self._stream:
                self._body += piece
                yield piece
        except Exception:
            self._broken = True
            raise

    def close(self) -> None:
        self._stream.close()
        self._save(bytes(self._body), self._broken)

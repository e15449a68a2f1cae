"""Save an endpoint's raw replies to a file, and serve them again with no network."""

import json
import threading
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import httpx2

from toolwire.models.address import public, secrets_among
from toolwire.models.chat import ChatToolwire
from toolwire.wire.recordings import Recorded, read_recording


def record(path: str | PathLike[str], **client_settings: Any) -> httpx2.Client:
    """An `http_client=` that appends each exchange to `path`. No key is written.

    The file holds the whole conversation, so read it before you share it.
    """
    writing = threading.Lock()

    def ask_for_plain_bytes(request: httpx2.Request) -> None:
        request.headers["accept-encoding"] = "identity"

    def watch(response: httpx2.Response) -> None:
        def save(body: bytes, broken: bool) -> None:
            line = _line(response, body, broken)
            with writing, Path(path).open("ab") as file:
                file.write(line)

        if response.is_closed:  # A mock transport's reply is in memory already.
            save(response.content, False)
        else:
            response.stream = _Tee(response.stream, save)

    return httpx2.Client(
        event_hooks={"request": [ask_for_plain_bytes], "response": [watch]}, **client_settings
    )


def replay(path: str | PathLike[str], **settings: Any) -> ChatToolwire:
    """A model that gets the recorded replies in order, through the same code as live ones.

    Args:
        path: A file that `record` wrote.
        settings: Fields of `ChatToolwire`. The model's name and address default to the recording's;
            give `format=` again if the recorded model had one.
    """
    exchanges = read_recording(Path(path).read_text(encoding="utf-8-sig"))
    unplayed = iter(exchanges)

    def serve(request: httpx2.Request) -> httpx2.Response:
        exchange = next(unplayed, None)
        if exchange is None:
            return httpx2.Response(410, json={"error": f"the recording has only {len(exchanges)} replies"})
        headers = {"content-type": exchange.content_type, "retry-after-ms": "1"}
        return httpx2.Response(exchange.status, headers=headers, content=_played(exchange))

    recorded: dict[str, Any] = {
        "model": exchanges[0].request.get("model"),
        "base_url": exchanges[0].url,
        "api_key": "replayed",
    }
    return ChatToolwire(
        **recorded | settings, http_client=httpx2.Client(transport=httpx2.MockTransport(serve))
    )


def _played(exchange: Recorded) -> Iterator[bytes]:
    yield exchange.body.encode(errors="surrogateescape")
    if exchange.broken:
        raise httpx2.ReadError("as recorded")


def _line(response: httpx2.Response, body: bytes, broken: bool) -> bytes:
    request = response.request
    sent = json.loads(request.content)
    line = Recorded(
        url=public(str(request.url)),
        request=sent,
        status=response.status_code,
        content_type=response.headers.get("content-type", ""),
        body=body.decode(errors="surrogateescape"),
        broken=broken,
    ).to_line()
    # Servers quote a key that they refuse.
    for secret in secrets_among([*request.headers.items(), *request.url.params.multi_items(), *sent.items()]):
        line = line.replace(secret.encode(), b"[key]")
    return line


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

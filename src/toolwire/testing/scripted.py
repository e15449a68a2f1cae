"""A model that says what a test tells it to."""

import re
import threading
from collections.abc import Generator, Iterable
from typing import Any

from langchain_core.messages import AIMessage

from toolwire.errors import UsageError
from toolwire.models.chat import ChatToolwire
from toolwire.models.fingerprint import fingerprint
from toolwire.models.source import Request, Source
from toolwire.wire.calls import InvalidToolCall, ToolCall, still_invalid, to_json
from toolwire.wire.content import text_of
from toolwire.wire.messages import read_message


def call(name: str, /, **args: Any) -> ToolCall:
    """A tool call for a `ScriptedModel` to make."""
    return ToolCall("", name, args)


class ScriptedModel(ChatToolwire):
    """A `ChatToolwire` that gives set replies in order, and records its requests.

    Args:
        replies: Each is a string, a `call(...)`, a list of those for one reply, an `AIMessage`
            or an assistant dict (whose broken arguments make an invalid call), or an exception to raise.
    """

    def __init__(self, replies: Iterable[Any] = (), **settings: Any) -> None:
        script = _Script([replies] if isinstance(replies, str) else list(replies))
        super().__init__(**{"source": script, "model": "scripted", **settings})

    @property
    def requests(self) -> list[Request]:
        """What it was asked, each with `.messages` and `.tools` as OpenAI dicts, and `.tool_choice`."""
        assert isinstance(self.source, _Script)
        return self.source.requests


class _Script(Source):
    def __init__(self, replies: list[Any]) -> None:
        self._replies = replies
        self._lock = threading.Lock()
        self._token = fingerprint(self)
        self.requests: list[Request] = []

    def identity(self) -> dict[str, Any]:
        return {"instance": self._token}

    def stream(self, request: Request) -> Generator[Any, None, None]:
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
        if number > len(self._replies):
            raise UsageError(f"The script has {len(self._replies)} replies, and this is request {number}.")
        reply = self._replies[number - 1]
        if isinstance(reply, BaseException):
            raise reply
        yield from _chunks(reply)


def _chunks(reply: Any) -> Generator[Any, None, None]:
    calls: list[ToolCall | InvalidToolCall] = []
    for part in reply if isinstance(reply, list) else [reply]:
        if isinstance(part, ToolCall):
            calls.append(part)
            continue
        message = read_message(("assistant", part) if isinstance(part, str) else part)
        calls += message.calls
        yield {"reasoning_content": message.reasoning}
        yield from re.findall(r"\s*\S+|\s+", text_of(message.content))
    for index, made in enumerate(calls):
        arguments = to_json(made.args) if isinstance(made, ToolCall) else still_invalid(made.raw)
        yield {"tool_calls": [{"index": index, "id": made.id, "name": made.name, "arguments": arguments}]}
    given = reply if isinstance(reply, AIMessage) else AIMessage("")
    finish_reason = given.response_metadata.get("finish_reason") or ("tool_calls" if calls else "stop")
    yield {"choices": [{"finish_reason": finish_reason}], "usage": given.usage_metadata}

"""A model that says what a test tells it to."""

import re
import threading
from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage

from toolwire.client.function import decoded, fingerprint
from toolwire.client.model import ChatRequest, Deltas, Source
from toolwire.core.arguments.reading import still_invalid
from toolwire.core.conversation import Call, Request, ToolCall, to_json
from toolwire.core.errors import UsageError
from toolwire.core.history.reading import read_message
from toolwire.core.protocols.events import AnyDecoder
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.langchain.chat import ChatToolwire


def call(name: str, /, **args: Any) -> ToolCall:
    """A tool call for a `ScriptedModel` to make."""
    return ToolCall("", name, args)


class ScriptedModel(ChatToolwire):
    """A `ChatToolwire` that gives set replies in order, and records its requests.

    Unless `reask=` is given, each call of it takes exactly one reply, also an unusable one.

    Args:
        replies: Each is a string, a `call(...)`, a list of those for one reply, an `AIMessage`
            or an assistant dict (whose broken arguments make an invalid call), or an exception to raise.
    """

    def __init__(self, replies: Iterable[Any] = (), **settings: Any) -> None:
        script = _Script([replies] if isinstance(replies, str) else list(replies))
        super().__init__(**{"source": script, "model": "scripted", "reask": 0, **settings})

    @property
    def requests(self) -> list[ChatRequest]:
        """What it was asked, each with `.messages` and `.tools` as OpenAI dicts, and `.tool_choice`."""
        assert isinstance(self.source, _Script)
        return self.source.requests


class _Script(Source):
    provider = replace(UNKNOWN, schema_rules=())

    def __init__(self, replies: list[Any]) -> None:
        super().__init__()
        self._replies = replies
        self._lock = threading.Lock()
        self._token = fingerprint(self)
        self.requests: list[ChatRequest] = []

    def identity(self) -> dict[str, Any]:
        return {"instance": self._token}

    def stream(self, request: Request, provider: Provider) -> Deltas:
        with self._lock:
            self.requests.append(ChatRequest.of(request, provider))
            number = len(self.requests)
        if number > len(self._replies):
            raise UsageError(f"The script has {len(self._replies)} replies, and this is request {number}.")
        reply = self._replies[number - 1]
        if isinstance(reply, BaseException):
            raise reply
        yield from decoded(_chunks(reply), AnyDecoder())


def _chunks(reply: Any) -> Generator[Any, None, None]:
    calls: list[Call] = []
    text = ""
    for part in reply if isinstance(reply, list) else [reply]:
        if isinstance(part, ToolCall):
            calls.append(part)
            continue
        message = read_message(("assistant", part) if isinstance(part, str) else part)
        calls += message.calls
        yield {"reasoning_content": message.reasoning}
        text += message.text
        yield from ({"content": word} for word in re.findall(r"\s*\S+|\s+", message.text))
    for index, made in enumerate(calls):
        arguments = to_json(made.args) if isinstance(made, ToolCall) else still_invalid(made.raw)
        yield {"tool_calls": [{"index": index, "id": made.id, "name": made.name, "arguments": arguments}]}
    given = reply if isinstance(reply, AIMessage) else AIMessage("")
    # Without a finish reason an empty reply stands, and is not asked for again.
    usual = "tool_calls" if calls else "stop" if text.strip() else None
    finish_reason = given.response_metadata.get("finish_reason") or usual
    yield {"choices": [{"finish_reason": finish_reason}], "usage": given.usage_metadata}

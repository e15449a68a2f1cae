"""A client's request in the core's words, and what the three protocols' readers share."""

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec

from toolwire.core.conversation import Api, Json, Message, Request, Tool
from toolwire.core.errors import UsageError
from toolwire.core.history.content import layout_notes
from toolwire.core.history.reading import apply_notes
from toolwire.core.protocols.events import MISSHAPEN
from toolwire.core.tools import read_choice
from toolwire.gateway.relaying import Relayed

_Shape = TypeVar("_Shape")
# A server behind the gateway, such as LiteLLM, may take these for an address or a key.
_NEVER_SENT = frozenset({"api_key", "api_base", "base_url", "extra_headers", "extra_query", "user_config"})
# The core reads these as settings of its own. From a client they are ordinary fields of the body.
_SENT_AS_THEY_ARE = ("timeout", "extra_body", "tool_choice")
_ENVELOPE = "toolwire:"


@dataclass
class Incoming:
    """One request.

    Attributes:
        tool_origins: For a function that stands for another kind of tool, how its call is written.
        body: The request as it came.
    """

    api: Api
    request: Request
    relayed: Relayed
    body: Json = field(default_factory=dict)
    wants_usage: bool = True
    tool_origins: dict[str, Json] = field(default_factory=dict)

    def __post_init__(self) -> None:
        given = tuple(name for name in self.relayed.own_options if name in self.request.options)
        self.relayed = replace(self.relayed, own_options=given)

    def add_own_option(self, name: str, value: Any) -> None:
        """An option that goes only to a server of the client's protocol."""
        self.relayed = replace(self.relayed, own_options=(*self.relayed.own_options, name))
        self.request = replace(self.request, options={**self.request.options, name: value})


def checked(value: Any, shape: type[_Shape], at: str = "$") -> _Shape:
    """Raises `UsageError`, naming the field, if `value` is not in that shape."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem = str(error)
        raise UsageError(
            problem.replace("`$", f"`{at}") if "`$" in problem else f"{problem} - at `{at}`"
        ) from None


def core_request(
    body: Json, read: Iterable[str], messages: list[Message], tools: list[Tool], choice: Any
) -> Request:
    """`read` names the fields of `body` that are not passed on as options."""
    if not any(message.role in ("user", "assistant", "system", "developer") for message in messages):
        raise UsageError("`messages` or `input` has to hold at least one message that is no tool's result.")
    left_out = {*read, *_NEVER_SENT, "tools", "tool_choice", "stream", "stream_options"}
    options = {name: value for name, value in body.items() if name not in left_out and value is not None}
    for name in ("max_completion_tokens", "max_output_tokens"):
        if name in options:
            options["max_tokens"] = options.pop(name)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice, tools = _allowed(choice.get("allowed_tools", choice), tools)
    try:
        chosen = read_choice(choice, tools)
    except UsageError:
        if all(tool.is_function for tool in tools):
            raise
        chosen, options["tool_choice"] = None, choice  # It may force one of the server's own tools.
    if kept := {name: options.pop(name) for name in _SENT_AS_THEY_ARE if name in options}:
        options["extra_body"] = kept
    return Request(messages, tools, chosen, options, live=bool(body.get("stream")))


def _allowed(choice: Json, tools: list[Tool]) -> tuple[Any, list[Tool]]:
    """A choice among some of the tools, as its mode and those tools."""
    named = (entry.get("function", entry) for entry in choice["tools"])
    names = {flat_name(each.get("namespace"), each.get("name")) or each["type"] for each in named}
    if unknown := names - {tool.name for tool in tools}:
        raise UsageError(f"`tool_choice` allows {min(unknown)[:100]!r}, which is not among the tools.")
    return choice.get("mode", "auto"), [tool for tool in tools if tool.name in names]


def flat_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name or ""


def picked(body: Json, names: Iterable[str]) -> Json:
    return {name: body[name] for name in names if body.get(name) is not None}


def envelope_of(reply: Message) -> str | None:
    """What the server wants back and the client's protocol has no place for, as one opaque text.

    The client returns it as it would a signature, so the gateway keeps no state.
    """
    notes: Json = {
        **layout_notes(reply),
        "fields": picked(reply.provider_fields, ["reasoning_details"]),
        "call_fields": {
            call.id: dict(call.provider_fields) for call in reply.tool_calls if call.provider_fields
        },
    }
    is_signed = any(entry.get("native") and entry["type"] != "text" for entry in notes.get("layout", ()))
    if not (is_signed or notes["fields"] or (notes["call_fields"] and not reply.origin)):
        return None
    return _ENVELOPE + base64.urlsafe_b64encode(json.dumps(notes).encode()).decode()


def is_envelope(text: Any) -> bool:
    return isinstance(text, str) and text.startswith(_ENVELOPE)


def open_envelope(message: Message, text: str) -> None:
    try:
        apply_notes(message, json.loads(base64.urlsafe_b64decode(text.removeprefix(_ENVELOPE))))
    except (ValueError, *MISSHAPEN):
        raise UsageError(f"Message {message.position} holds reasoning data that has been changed.") from None

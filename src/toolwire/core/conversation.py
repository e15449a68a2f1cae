"""The types that every protocol is translated to: messages as ordered parts, tools, and a request."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from toolwire.core.finish import finish_reason_in
from toolwire.core.limits import DEFAULT_LIMITS, Limits

Api = Literal["chat", "responses", "messages", "ollama"]
Json = dict[str, Any]
Acceptor = Callable[[Json, list[tuple[str | int, ...]]], bool | str]

InvalidKind = Literal[
    "unreadable", "wrong_argument", "missing_argument", "unknown_tool", "not_allowed", "broken_rule"
]

FEEDBACK_OPENING = "This call was not run:"
WRITTEN_BY = "feedback_from"
"""The metadata key of a user turn that the user did not write. It names the middleware that did."""

to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


@dataclass(slots=True)
class ToolCall:
    """A call that arrived whole.

    Attributes:
        repairs: Each mistake that was repaired to read it.
        provider_fields: What else the provider sent on it, such as a thought signature.
    """

    __module__ = "toolwire.conversation"  # Its name in checkpoints: see stored_names.py.

    id: str
    name: str
    args: dict[str, Any]
    repairs: tuple[str, ...] = ()
    provider_fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class InvalidToolCall:
    """A call that must not run: its `raw` text, and the `reason`.

    Attributes:
        kind: "unreadable" for a call that is cut off or malformed. The others arrived whole:
            "wrong_argument", "missing_argument", "unknown_tool", "not_allowed" by the request,
            or a "broken_rule" of `ToolRules`.
    """

    __module__ = "toolwire.conversation"  # Its name in checkpoints: see stored_names.py.

    id: str
    name: str
    raw: str
    reason: str
    provider_fields: Mapping[str, Any] = field(default_factory=dict)
    kind: InvalidKind = "unreadable"

    @property
    def feedback(self) -> str:
        """What the model is told in answer. The reason for a broken rule says itself what to do next."""
        advice = "" if self.kind == "broken_rule" else " Send it again, whole and valid."
        return f"{FEEDBACK_OPENING} {self.reason.rstrip('.')}.{advice}"


Call = ToolCall | InvalidToolCall


@dataclass(slots=True)
class Text:
    """Text for a reader.

    Attributes:
        fields: What else the caller put on the part, such as `cache_control`. It goes to any provider.
        native: What else the server put on it, such as citations. It goes back only to that server.
    """

    text: str
    fields: Json | None = None
    native: Json | None = None


@dataclass(slots=True)
class Thinking:
    """Reasoning. `native` is the server's own block or item, with its signature."""

    text: str
    native: Json | None = None


@dataclass(slots=True)
class Media:
    """An image, a sound, a video or a file.

    Attributes:
        url: An address, or the data itself as a `data:` URL.
        details: `file_id`, `filename` and `detail`, where given. A document may also have `citations`,
            `title` and `context`.
        fields: As for `Text`.
        written: The protocol that the part was written for, and the part. That protocol gets it unchanged.
    """

    kind: str
    url: str = ""
    details: Json = field(default_factory=dict)
    fields: Json = field(default_factory=dict)
    written: tuple[Api, Json] | None = None

    def inline(self) -> tuple[str, str] | None:
        """The MIME type and the base64 data, unless the media is only referred to."""
        if not self.url.startswith("data:"):
            return None
        head, _, data = self.url.partition(",")
        return head[5:].partition(";")[0], data


@dataclass(slots=True)
class Opaque:
    """A part that toolwire does not read, such as a server's own web search. It is sent unchanged."""

    value: Json


Part = Text | Thinking | Media | Opaque | Call


class Origin(NamedTuple):
    """Who wrote a reply's native data. A signature is worthless anywhere else. "" is any provider."""

    api: Api
    provider: str = ""


Origin.__module__ = "toolwire.conversation"  # Its name in checkpoints: see stored_names.py.


@dataclass(slots=True)
class Message:
    """One message, whatever it was written as.

    Attributes:
        role: "system", "developer", "user", "assistant", "tool", or the legacy "function".
        call_id: The call that a tool's result answers.
        is_error: The result reports a failure.
        as_list: The content was written as a list of parts, and goes out as one.
        reasoning_field: The field of chat completions that the reasoning came in.
        provider_fields: What else the provider or the caller put on the message.
        position: Its place in the caller's history, for reports.
        metadata: What describes a model's reply, by the names of LangChain's `response_metadata`.
        usage: A reply's token counts, in the shape of LangChain's `usage_metadata`.
    """

    role: str
    parts: list[Part]
    name: str | None = None
    call_id: str = ""
    is_error: bool = False
    as_list: bool = False
    reasoning_field: str = "reasoning_content"
    provider_fields: Json = field(default_factory=dict)
    origin: Origin | None = None
    position: int = 0
    metadata: Json = field(default_factory=dict)
    usage: Json | None = None

    @property
    def finish_reason(self) -> str | None:
        """The server's own word for why the reply ended. A message that no server wrote has none."""
        return finish_reason_in(self.metadata)

    @property
    def is_from_user(self) -> bool:
        """Whether the user said this. Feedback and summaries have the user's role too, and do not count."""
        return self.role == "user" and WRITTEN_BY not in self.metadata

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Thinking])

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, (ToolCall, InvalidToolCall))]

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def invalid_calls(self) -> list[InvalidToolCall]:
        return [part for part in self.parts if type(part) is InvalidToolCall]


def text_message(role: str, text: str, **fields: Any) -> Message:
    """A message of plain text."""
    return Message(role, [Text(text)] if text else [], **fields)


@dataclass(slots=True)
class Tool:
    """A tool that a model is offered.

    Attributes:
        name: For a tool of the server's own, its type, such as "web_search".
        parameters: The JSON schema of its arguments.
        fields: What else describes it, such as `strict`. For a tool of the server's own, all of it.
        marks: What stood beside the function in chat completions, such as `cache_control`.
        is_function: False for a tool of the server's own.
        accepts: Asked about arguments that break the schema, with the paths of their undeclared keys. True
            if the tool itself takes them and drops none. Otherwise False, or its own words for the model.
    """

    name: str
    description: str | None = None
    parameters: Json | None = None
    fields: Json | None = None
    marks: Json | None = None
    is_function: bool = True
    accepts: Acceptor | None = field(default=None, compare=False)


class ToolChoice(NamedTuple):
    """Whether the model may, may not or has to call a tool. With a `name`, it has to call that one."""

    mode: Literal["auto", "none", "required"]
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Handling:
    """How a turn treats its request and its replies. The defaults suit a program that gets a whole message.

    Attributes:
        needs_all_calls_valid: A reply with valid and invalid calls is asked for again, since the caller
            cannot be shown an invalid one.
        needs_offered_tool: A call is invalid if no tools were offered. Otherwise the program may have
            described its own in the prompt.
        asks_again_after_break: A stream that breaks off is asked for again, and raises nothing.
        accepts_probe: A reply cut off by a tiny `max_tokens`, as in a client's health check, is accepted.
            Its unfinished call is dropped.
        marks_empty_reply: An empty reply that the turn accepts is marked, so that no agent around it raises.
        may_change_api: The protocol may change for the sake of a tool or a setting.
        may_drop_thinking: A setting for thinking that the model refuses is left out.
        cap_is_limit: The model's own `max_tokens` is the highest that a request may ask for.
        native_api: From a server of this protocol, a listener also gets the blocks as they were written.
        shares_event_loop: Steps that can take long run in threads.
        is_large: Fitting and encoding this request are such steps.
        adapt: Changes the request and the provider's rules, once the attempt's protocol is known. It also
            gets the model's name, and None for the provider if the source is no server.
    """

    needs_all_calls_valid: bool = False
    needs_offered_tool: bool = False
    asks_again_after_break: bool = False
    accepts_probe: bool = False
    marks_empty_reply: bool = False
    may_change_api: bool = True
    may_drop_thinking: bool = False
    cap_is_limit: bool = False
    native_api: Api | None = None
    shares_event_loop: bool = False
    is_large: bool = False
    adapt: "Callable[[Request, Any, str], tuple[Request, Any]] | None" = None


@dataclass(frozen=True, slots=True)
class Tracking:
    """What a recording says of a request, beside its body. See `recording.file.Recorded` for the fields.

    Attributes:
        on_response: Gets each HTTP response before it is read, with the body and the time of its request.
        asked: The turn's request as the program gave it.
        was_changed: What goes out is not `asked`, since it was fitted to the server or is a later try.
    """

    id: str = ""
    thread: str = ""
    on_response: "Callable[[Any, Json, float, Tracking], None] | None" = None
    attempt: int = 0
    provider: str = ""
    format: str = ""
    asked: "Request | None" = None
    was_changed: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    """What a model is asked.

    Attributes:
        options: `model`, `temperature`, `response_format` and the like, by ChatOpenAI's names for them.
        live: The reply is streamed to the caller, so text that was sent cannot be taken back.
        answer: For structured output, what the answer's JSON has to fit, described as a tool.
    """

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice | None = None
    options: Json = field(default_factory=dict)
    limits: Limits = DEFAULT_LIMITS
    live: bool = False
    handling: Handling = Handling()
    answer: Tool | None = None
    tracking: Tracking = Tracking()

    @property
    def model(self) -> str:
        return str(self.options.get("model", ""))

    @property
    def allowed_tools(self) -> list[Tool]:
        """The tools that the choice leaves to the model."""
        mode, name = self.tool_choice or ("auto", None)
        if mode == "none":
            return []
        return [tool for tool in self.tools if tool.name == name] if name else self.tools

    @property
    def must_call(self) -> bool:
        return bool(self.tools and self.tool_choice and self.tool_choice.mode == "required")

"""A client's request as a core `Request`, and the code that the three protocols' readers share."""

import base64
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec

from toolwire.core.conversation import Api, Handling, Json, Message, Request, Tool
from toolwire.core.errors import UsageError
from toolwire.core.history.content import layout_notes
from toolwire.core.history.reading import apply_notes
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.events import MISSHAPEN
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.core.providers.catalog import family_of
from toolwire.core.providers.thinking import EFFORTS, thinking_fields
from toolwire.core.tools import read_choice

# How a turn handles a client's request, which may go out in another protocol than it came in.

# With these, a client could get past the operator's cap on llama-server or Ollama, or take all its memory.
_OPERATORS_OWN = frozenset(
    {"n_predict", "num_predict", "num_ctx", "options", "keep_alive", "truncate", "shift"}
    | {"num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "numa"}
    | {"low_vram", "f16_kv", "draft_num_predict", "least_context", "most_context"}
)
_RUN_BY_CLIENT = ("bash_", "text_editor_", "computer_", "memory_")


@dataclass(frozen=True, slots=True)
class Relayed:
    """How a client wrote its request. Each attempt goes by it, since a fallback changes the protocol.

    Attributes:
        own_options: The options that only `api` has, such as `store`. Another protocol does without.
        thinking: What stands for some of those in another protocol.
        needs: The fields that another protocol can neither carry nor do without.
        portable: Takes out of the messages and the tools what only `api` has.
        native: Puts back, for a server of that protocol, what was moved as the request was read.
    """

    api: Api
    own_options: tuple[str, ...] = ()
    thinking: bool | str | None = None
    needs: tuple[str, ...] = ()
    portable: Callable[[Request], Request] | None = None
    native: Callable[[Request], Request] | None = None

    def handling(self, *, is_large: bool) -> Handling:
        return Handling(
            needs_all_calls_valid=True,  # No protocol can show a client an invalid call.
            needs_offered_tool=True,
            asks_again_after_break=True,  # A client would take half a reply for all of it.
            accepts_probe=True,
            marks_empty_reply=True,  # The client is the agent, and reads the finish reason itself.
            may_change_api=False,
            may_drop_thinking=True,  # Clients ask for thinking whatever the model.
            cap_is_limit=True,
            native_api=self.api,
            shares_event_loop=True,
            is_large=is_large,
            adapt=self._adapt,
        )

    def _adapt(
        self, request: Request, provider: Provider | None, model: str
    ) -> tuple[Request, Provider | None]:
        is_same_protocol = provider and provider.api == self.api
        rules = _without_caution(provider, model) if provider and is_same_protocol else provider
        return _for_server(self, request, provider, model), rules


def _for_server(relayed: Relayed, request: Request, provider: Provider | None, model: str) -> Request:
    """The request without what only the client's protocol has. A model with no server has no `provider`.

    Raises:
        UsageError: Something can neither be carried nor left out.
    """
    if not _OPERATORS_OWN.isdisjoint(request.options):
        request = replace(
            request, options={k: v for k, v in request.options.items() if k not in _OPERATORS_OWN}
        )
    if provider and provider.api == relayed.api:
        # A known self-hosted server runs no tools. An unknown one may be a proxy for one that does.
        runs_none = provider.self_hosted and provider.name != UNKNOWN.name
        request = _without_server_tools(request) if runs_none else request
        return relayed.native(request) if relayed.native else request
    request = _without_server_tools(request)
    uncarried = PROTOCOLS[provider.api].uncarried if provider else ()
    options = {name: value for name, value in request.options.items() if name not in relayed.own_options}
    tools = (f"tools: {tool.name}" for tool in request.tools if not tool.is_function)
    if lost := [*relayed.needs, *tools, *filter(options.get, uncarried)]:
        raise UsageError(f"`{lost[0]}` cannot be carried to the model behind this gateway. Leave it out.")
    options = {name: value for name, value in options.items() if name not in uncarried}
    if provider and _can_think_so(provider, model, relayed.thinking):
        options["thinking"] = relayed.thinking
    request = replace(request, options=options)
    return relayed.portable(request) if relayed.portable else request


def _without_caution(provider: Provider, model: str) -> Provider:
    """Relax the provider's most cautious rules, for a request that the client wrote for such a server."""
    is_unknown = provider.name == UNKNOWN.name
    if provider.api == "messages":  # An unknown server of a Claude is a proxy for Anthropic's.
        is_claude = is_unknown and "claude-opus-5" in family_of(model).lineage
        return replace(provider, system_rule="after_user") if is_claude else provider
    takes_parts = provider.api == "responses" or provider.name in ("openai", "azure")
    return (
        replace(provider, text_parts="anywhere")
        if takes_parts and provider.text_parts == "user"
        else provider
    )


def _without_server_tools(request: Request) -> Request:
    """Drop server-side tools, such as the web search that coding agents offer to any model.

    If `tool_choice` forces such a tool, the request stays as it is.
    """
    kept = [tool for tool in request.tools if tool.is_function or tool.name.startswith(_RUN_BY_CLIENT)]
    is_forced = "tool_choice" in request.options.get("extra_body", ()) or (request.must_call and not kept)
    return request if is_forced or len(kept) == len(request.tools) else replace(request, tools=kept)


def _can_think_so(provider: Provider, model: str, thinking: bool | str | None) -> bool:
    """Whether the model can follow this thinking setting. Clients send one whatever the model is."""
    if thinking is None or thinking not in (True, False, *EFFORTS):
        return False
    try:
        thinking_fields(provider, model, thinking)
    except UsageError:
        return False
    return True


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


def in_shape(value: Any, shape: type[_Shape], at: str = "$") -> _Shape:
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

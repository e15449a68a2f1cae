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

# Options that only the operator may set.
# With these, a client could get past the operator's cap on llama-server or Ollama, or take all its memory.
_OPERATOR_ONLY_OPTIONS = frozenset(
    {"n_predict", "num_predict", "num_ctx", "options", "keep_alive", "truncate", "shift"}
    | {"num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "numa"}
    | {"low_vram", "f16_kv", "draft_num_predict", "least_context", "most_context"}
)
# The type prefixes of Anthropic's built-in tools that the client runs, as in "bash_20250124".
_RUN_BY_CLIENT = ("bash_", "text_editor_", "computer_", "memory_")


@dataclass(frozen=True, slots=True)
class Relayed:
    """What is specific to the client's protocol in a request.

    The request is adapted anew for each attempt, since a fallback model may speak another protocol.

    Attributes:
        native_options: The options that only `api` has, such as `store`. Other protocols' servers get none.
        thinking: The client's thinking setting in toolwire's terms, for a server of another protocol.
        native_only_fields: The fields that another protocol can neither carry nor do without.
        to_portable: Removes what only `api` has from the messages and the tools.
        to_native: For a server that speaks `api`, puts back what was moved when the request was read.
    """

    api: Api
    native_options: tuple[str, ...] = ()
    thinking: bool | str | None = None
    native_only_fields: tuple[str, ...] = ()
    to_portable: Callable[[Request], Request] | None = None
    to_native: Callable[[Request], Request] | None = None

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
        request = _for_server(self, request, provider, model)
        if provider and provider.api == self.api:
            provider = _with_relaxed_rules(provider, model)
        return request, provider


def _for_server(relayed: Relayed, request: Request, provider: Provider | None, model: str) -> Request:
    """The request without what only the client's protocol has. A model with no server has no `provider`.

    Raises:
        UsageError: Something can neither be carried nor left out.
    """
    if not _OPERATOR_ONLY_OPTIONS.isdisjoint(request.options):
        allowed = {
            name: value for name, value in request.options.items() if name not in _OPERATOR_ONLY_OPTIONS
        }
        request = replace(request, options=allowed)
    if provider and provider.api == relayed.api:
        # A known self-hosted server runs no tools. An unknown one may be a proxy for one that does.
        if provider.self_hosted and provider.name != UNKNOWN.name:
            request = _without_server_tools(request)
        return relayed.to_native(request) if relayed.to_native else request
    request = _without_server_tools(request)
    uncarried = PROTOCOLS[provider.api].uncarried if provider else ()
    options = {name: value for name, value in request.options.items() if name not in relayed.native_options}
    tools = (f"tools: {tool.name}" for tool in request.tools if not tool.is_function)
    if lost := [*relayed.native_only_fields, *tools, *filter(options.get, uncarried)]:
        raise UsageError(f"`{lost[0]}` cannot be carried to the model behind this gateway. Leave it out.")
    options = {name: value for name, value in options.items() if name not in uncarried}
    if provider and _supports_thinking(provider, model, relayed.thinking):
        options["thinking"] = relayed.thinking
    request = replace(request, options=options)
    return relayed.to_portable(request) if relayed.to_portable else request


def _with_relaxed_rules(provider: Provider, model: str) -> Provider:
    """Relax the provider's most cautious rules, for a request that the client wrote for such a server."""
    is_unknown = provider.name == UNKNOWN.name
    if provider.api == "messages":  # An unknown server with a Claude model is a proxy for Anthropic.
        is_claude = is_unknown and "claude-opus-5" in family_of(model).lineage
        return replace(provider, system_rule="after_user") if is_claude else provider
    takes_parts = provider.api == "responses" or provider.name in ("openai", "azure")
    if takes_parts and provider.text_parts == "user":
        return replace(provider, text_parts="anywhere")
    return provider


def _without_server_tools(request: Request) -> Request:
    """Drop server-side tools, such as the web search that coding agents offer to any model.

    If `tool_choice` forces such a tool, the request stays as it is.
    """
    kept = [tool for tool in request.tools if tool.is_function or tool.name.startswith(_RUN_BY_CLIENT)]
    is_forced = "tool_choice" in request.options.get("extra_body", ()) or (request.must_call and not kept)
    return request if is_forced or len(kept) == len(request.tools) else replace(request, tools=kept)


def _supports_thinking(provider: Provider, model: str, thinking: bool | str | None) -> bool:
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
# toolwire has settings of these names. From a client they are ordinary fields, and go into `extra_body`.
_SENT_AS_THEY_ARE = ("timeout", "extra_body", "tool_choice")
_ENVELOPE = "toolwire:"


@dataclass
class Incoming:
    """A client's request, once it has been read.

    Attributes:
        tool_origins: By the name that the model sees, each tool's type, name and namespace as the client
            declared them. Calls are written back in those terms.
        body: The request as it came.
    """

    api: Api
    request: Request
    relayed: Relayed
    body: Json = field(default_factory=dict)
    wants_usage: bool = True
    tool_origins: dict[str, Json] = field(default_factory=dict)

    def __post_init__(self) -> None:
        given = tuple(name for name in self.relayed.native_options if name in self.request.options)
        self.relayed = replace(self.relayed, native_options=given)

    def add_native_option(self, name: str, value: Any) -> None:
        """An option that goes only to a server of the client's protocol."""
        self.relayed = replace(self.relayed, native_options=(*self.relayed.native_options, name))
        self.request = replace(self.request, options={**self.request.options, name: value})


def in_shape(value: Any, shape: type[_Shape], at: str = "$") -> _Shape:
    """Validate `value` as `shape`. An error names the field, below the JSON path `at`."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        message = str(error)  # msgspec gives a path from `$`, the root of `value`, unless that is at fault.
        message = message.replace("`$", f"`{at}") if "`$" in message else f"{message} - at `{at}`"
        raise UsageError(message) from None


def core_request(
    body: Json, consumed_fields: Iterable[str], messages: list[Message], tools: list[Tool], choice: Any
) -> Request:
    """Build the core request. The fields of `body` become its options, except those in `consumed_fields`."""
    if not any(message.role in ("user", "assistant", "system", "developer") for message in messages):
        raise UsageError("`messages` or `input` has to hold at least one message that is no tool's result.")
    left_out = {*consumed_fields, *_NEVER_SENT, "tools", "tool_choice", "stream", "stream_options"}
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
        chosen, options["tool_choice"] = None, choice  # It may force a server-side tool.
    if kept := {name: options.pop(name) for name in _SENT_AS_THEY_ARE if name in options}:
        options["extra_body"] = kept
    return Request(messages, tools, chosen, options, live=bool(body.get("stream")))


def _allowed(choice: Json, tools: list[Tool]) -> tuple[Any, list[Tool]]:
    """Turn an `allowed_tools` choice into its mode ("auto" or "required") and the tools that it allows."""
    named = (entry.get("function", entry) for entry in choice["tools"])
    names = {flat_name(each.get("namespace"), each.get("name")) or each["type"] for each in named}
    if unknown := names - {tool.name for tool in tools}:
        raise UsageError(f"`tool_choice` allows {min(unknown)[:100]!r}, which is not among the tools.")
    return choice.get("mode", "auto"), [tool for tool in tools if tool.name in names]


def flat_name(namespace: str | None, name: str | None) -> str:
    """The name under which the model sees a tool of a namespace, such as "crm__find_user"."""
    return f"{namespace}__{name}" if namespace else name or ""


def picked(body: Json, names: Iterable[str]) -> Json:
    """The entries of `body` that have one of these names and are not None."""
    return {name: body[name] for name in names if body.get(name) is not None}


def envelope_of(reply: Message) -> str | None:
    """Pack what the server needs back, but the client's protocol has no field for, into one opaque string.

    An example is Anthropic's thinking signatures, for a client of chat completions. The client takes this
    "envelope" for encrypted reasoning and returns it with the history, so the gateway keeps no state.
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
    """Restore to a message of the history what `envelope_of` packed."""
    try:
        apply_notes(message, json.loads(base64.urlsafe_b64decode(text.removeprefix(_ENVELOPE))))
    except (ValueError, *MISSHAPEN):
        raise UsageError(f"Message {message.position} holds reasoning data that has been changed.") from None

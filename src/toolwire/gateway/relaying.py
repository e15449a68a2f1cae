"""How a turn handles a client's request, which may go out in another protocol than it came in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from toolwire.core.conversation import Api, Handling, Request
from toolwire.core.errors import UsageError
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.core.providers.catalog import family_of
from toolwire.core.providers.thinking import EFFORTS, thinking_fields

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
    """The rules without the cautious ones, for a request that the client has written for such a server."""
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
    """Coding agents offer a web search to any model. If the choice forces such a tool, it stays."""
    kept = [tool for tool in request.tools if tool.is_function or tool.name.startswith(_RUN_BY_CLIENT)]
    is_forced = "tool_choice" in request.options.get("extra_body", ()) or (request.must_call and not kept)
    return request if is_forced or len(kept) == len(request.tools) else replace(request, tools=kept)


def _can_think_so(provider: Provider, model: str, thinking: bool | str | None) -> bool:
    """Clients send a setting for thinking whatever the model, so one that cannot be followed is dropped."""
    if thinking is None or thinking not in (True, False, *EFFORTS):
        return False
    try:
        thinking_fields(provider, model, thinking)
    except UsageError:
        return False
    return True

"""What a provider asks of a request, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from toolwire.core.conversation import Api
from toolwire.core.errors import UsageError
from toolwire.core.providers.schemas import SCHEMA_RULES

IdRule = Literal["any", "short", "nine", "kimi"]
ThinkingWords = Literal["effort", "switch", "adaptive", "enable_thinking", "reasoning", "template"]
SystemRule = Literal["anywhere", "first", "after_user"]
UserRule = Literal["optional", "somewhere", "first"]
ConstraintKind = Literal["choice", "strict", "schema"]
TextParts = Literal["anywhere", "user", "nowhere"]
ALL_CHOICES = ("none", "required", "named")
FUNCTION = "function"
"""The name of the provider behind `from_stream`, unless one is given."""
PROVIDERS: dict[str, "Provider"] = {}
"""The built-in descriptions by name. `catalog` fills it as the package loads."""


@dataclass(frozen=True, kw_only=True)
class Provider:
    """What one provider asks of a request. The defaults suit an unknown OpenAI-compatible server.

    Attributes:
        name: Shown in errors and traces.
        base_url: Its usual address.
        hosts: Further hosts, or `.suffixes` of hosts, at which it is recognised.
        former_url: An older default address, tried when nothing listens at `base_url`.
        address_variables: The environment variables that may hold another address, in order.
        key_variables: The environment variables that may hold its key, in order.
        key_header: A header that takes the key, beside `Authorization`.
        takes_bearer: The key is sent as a bearer token, even if the protocol has another header for it.
        reply_mark: The `Server` header or `system_fingerprint` by which it is recognised at any address.
        truncates: It silently drops the start of a prompt that is too long.
        profile_id: Its id in the packages `models-dev` and `genai-prices`, if that is not its name.
        self_hosted: It needs no key, and the model's chat template sets some of the rules.
        reasoning_field: Where earlier reasoning is sent back: a field's name, "content" for a thinking
            part, "as_received" for the field that it came in, or None to leave it out.
        reasoning_filler: Sent as the reasoning of an assistant's turn that has none.
        opaque_fields: The provider-specific fields of messages and calls that are sent back; None for all.
        signature_filler: Sent as the thought signature of a turn whose calls have none.
        id_rule: Call ids are "any" text, "short" (40 of `a-zA-Z0-9_-`), "nine" letters or digits,
            or "kimi" (`functions.NAME:N`).
        empty_content: The content of a turn that has only calls.
        system_rule: System messages may stand "anywhere", only "first", or also right "after_user" turns.
            Those before the model's first turn are merged into one, and a later one becomes a user's turn.
        user_rule: A user's turn is "optional", has to stand "somewhere", or has to come "first".
        developer_role: It knows the role "developer"; otherwise that is sent as "system".
        user_after_tool: A user turn may directly follow a tool's result.
        alternating_roles: Neighbouring user turns, and assistant turns, have to be merged.
        token_cap_field: The name of the cap on output tokens.
        least_tokens: The lowest cap on output tokens that it takes.
        most_tokens: The highest cap that it takes, if that is known.
        ask_for_usage: Streamed usage has to be asked for, with `stream_options`.
        tool_choices: Which of "none", "required" and "named" it honours. The others are emulated.
        api: The protocol that is spoken unless `api=` or the address names another.
        own_tools_api: The protocol that its built-in tools, such as web search, need, if that is not `api`.
        api_paths: The path of each protocol that it does not serve under `base_url`.
        api_rules: For each protocol, the fields of this class that take other values in it.
        may_ignore_tools: It drops the tools without an error if the model's chat template does not use them.
        constraint: How a retry makes it generate only a valid call: a forced tool "choice", a forced choice
            with "strict" tools, or a response "schema". None if there is no way.
        takes_schema: It takes a JSON schema for the answer. Otherwise that goes into the prompt.
        schema_beside_tools: With a schema for the answer, the model can still call tools. None if not known.
        answers_in_reasoning: An answer that is constrained by a schema may arrive in the reasoning field.
        unsigned_thinking: Its Responses and Messages endpoints accept earlier reasoning without a signature.
        message_names: A message may carry a `name`.
        assistant_last: A history may end in an assistant's turn.
        strict_names: A tool's name is at most 64 of `a-zA-Z0-9_-`.
        strict_arguments: An argument's name is at most 64 of `a-zA-Z0-9_.-`.
        schema_rules: How tools' schemas are rewritten, by the names in `core/providers/schemas.py`.
        text_parts: The turns whose text may be a list of parts: "anywhere", only a "user"'s, or "nowhere".
        media_in_results: A tool's result may hold media. Otherwise they move to a user turn.
        media_kinds: Which of "image", "audio", "video" and "file" the model reads; None for all.
        renamed_options: Maps a setting to the provider's name for it, or to None if it is refused.
        exclusive_options: Settings of which it takes only one. The first that is set is sent.
        body_fields: Added to each request of chat completions.
        thinking_words: How thinking is switched (see `core/providers/thinking.py`); None if it cannot be.
        thinking_effort: The effort that `thinking=True` stands for, where only an effort turns thinking on.
        always_thinks: The model refuses to have thinking turned off.
        choices_unthinking: `tool_choices` while thinking is off, if that allows more.
        refused_while_thinking: The settings that it refuses in Messages while thinking is on.
    """

    name: str = "custom"
    base_url: str | None = None
    hosts: tuple[str, ...] = ()
    former_url: str | None = None
    address_variables: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()
    key_header: str | None = None
    takes_bearer: bool = True
    reply_mark: str | None = None
    truncates: bool = False
    profile_id: str | None = None
    self_hosted: bool = False
    reasoning_field: str | None = "as_received"
    reasoning_filler: str | None = None
    opaque_fields: tuple[str, ...] | None = None
    signature_filler: str | None = None
    id_rule: IdRule = "any"
    empty_content: Literal[""] | None = None
    system_rule: SystemRule = "anywhere"
    user_rule: UserRule = "optional"
    developer_role: bool = False
    user_after_tool: bool = True
    alternating_roles: bool = False
    token_cap_field: str = "max_tokens"
    least_tokens: int = 1
    most_tokens: int | None = None
    ask_for_usage: bool = True
    tool_choices: tuple[str, ...] = ALL_CHOICES
    api: Api = "chat"
    own_tools_api: Api | None = None
    api_paths: Mapping[str, str] = field(default_factory=dict, hash=False)
    api_rules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    may_ignore_tools: bool = False
    constraint: ConstraintKind | None = "choice"
    takes_schema: bool = True
    schema_beside_tools: bool | None = None
    answers_in_reasoning: bool = False
    unsigned_thinking: bool = False
    message_names: bool = True
    assistant_last: bool = True
    strict_names: bool = False
    strict_arguments: bool = False
    schema_rules: tuple[str, ...] = ()
    text_parts: TextParts = "user"
    media_in_results: bool = True
    media_kinds: tuple[str, ...] | None = None
    renamed_options: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    exclusive_options: tuple[str, ...] = ()
    body_fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    thinking_words: ThinkingWords | None = "effort"
    thinking_effort: str = "medium"
    always_thinks: bool = False
    choices_unthinking: tuple[str, ...] | None = None
    refused_while_thinking: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in (
            "hosts",
            "address_variables",
            "key_variables",
            "opaque_fields",
            "tool_choices",
            "schema_rules",
            "media_kinds",
            "exclusive_options",
        ):
            if isinstance(getattr(self, name), str):
                raise UsageError(f"Provider.{name} takes a tuple of strings, not one string.")
        for name, values, allowed in (
            ("id_rule", [self.id_rule], get_args(IdRule)),
            ("system_rule", [self.system_rule], get_args(SystemRule)),
            ("user_rule", [self.user_rule], get_args(UserRule)),
            ("constraint", [self.constraint], (*get_args(ConstraintKind), None)),
            ("text_parts", [self.text_parts], get_args(TextParts)),
            ("tool_choices", self.tool_choices, ALL_CHOICES),
            ("api", [self.api], get_args(Api)),
            ("schema_rules", self.schema_rules, tuple(SCHEMA_RULES)),
            ("thinking_words", [self.thinking_words], (*get_args(ThinkingWords), None)),
        ):
            if not set(values) <= set(allowed):
                raise UsageError(f"Provider.{name} is {getattr(self, name)!r}; choose from {allowed}.")

    @classmethod
    def named(cls, name: str, /, **overrides: Any) -> "Provider":
        """A built-in description, with any field overridden."""
        found = PROVIDERS.get(name.strip().lower())
        if found is None:
            raise UsageError(
                f"There is no provider {name!r}. Choose from {', '.join(PROVIDERS)}, "
                "or give base_url= for any other OpenAI-compatible server."
            )
        if unknown := overrides.keys() - vars(found).keys():
            raise UsageError(f"Provider has no field {unknown.pop()!r}. It has {', '.join(vars(found))}.")
        return replace(found, **overrides) if overrides else found

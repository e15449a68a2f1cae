"""What a provider asks of a request, as data."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from toolwire.errors import UsageError
from toolwire.wire.ids import IdRule

SystemRule = Literal["anywhere", "first"]
_CHOICES = ("none", "required", "named")


@dataclass(frozen=True, kw_only=True)
class Provider:
    """What one provider asks of a request. The defaults suit an unknown OpenAI-compatible server.

    Attributes:
        name: Shown in errors and traces.
        base_url: Its usual address.
        hosts: Further hosts, or `.suffixes` of hosts, at which it is recognised.
        key_variables: The environment variables that may hold its key, in order.
        key_header: A header that takes the key, beside `Authorization`.
        self_hosted: It needs no key, and the model's chat template sets some of the rules.
        reasoning_field: Where reasoning goes back: a field's name, "content" for a thinking part,
            "as_received", or None for nowhere.
        reasoning_filler: Sent as the reasoning of a turn that has calls and no reasoning.
        opaque_fields: The provider's own fields that go back on messages and calls; None for all.
        signature_filler: Sent as the thought signature of a turn whose calls have none.
        id_rule: Call ids are "any" text, "short" (40 of `a-zA-Z0-9_-`), "nine" letters or digits,
            or "kimi" (`functions.NAME:N`).
        empty_content: The content of a turn that has only calls.
        system_rule: System messages may stand "anywhere", or are merged into one that stands "first".
        developer_role: It knows the role "developer"; otherwise that is sent as "system".
        user_after_tool: A user turn may directly follow a tool's result.
        alternating_roles: Neighbouring user turns, and assistant turns, have to be merged.
        token_cap_field: The name of the cap on output tokens.
        ask_for_usage: Streamed usage has to be asked for, with `stream_options`.
        tool_choices: Which of "none", "required" and "named" it honours. The others are emulated.
    """

    name: str = "custom"
    base_url: str | None = None
    hosts: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()
    key_header: str | None = None
    self_hosted: bool = False
    reasoning_field: str | None = "as_received"
    reasoning_filler: str | None = None
    opaque_fields: tuple[str, ...] | None = None
    signature_filler: str | None = None
    id_rule: IdRule = "any"
    empty_content: Literal[""] | None = None
    system_rule: SystemRule = "anywhere"
    developer_role: bool = False
    user_after_tool: bool = True
    alternating_roles: bool = False
    token_cap_field: str = "max_tokens"
    ask_for_usage: bool = True
    tool_choices: tuple[str, ...] = _CHOICES

    def __post_init__(self) -> None:
        for name in ("hosts", "key_variables", "opaque_fields", "tool_choices"):
            if isinstance(getattr(self, name), str):
                raise UsageError(f"Provider.{name} takes a tuple of strings, not one string.")
        for name, values, allowed in (
            ("id_rule", [self.id_rule], get_args(IdRule)),
            ("system_rule", [self.system_rule], get_args(SystemRule)),
            ("tool_choices", self.tool_choices, _CHOICES),
        ):
            if not set(values) <= set(allowed):
                raise UsageError(f"Provider.{name} is {getattr(self, name)!r}; choose from {allowed}.")

    @classmethod
    def named(cls, name: str, /, **overrides: Any) -> "Provider":
        """A built-in description, with any field overridden."""
        from toolwire.wire.catalog import PROVIDERS

        found = PROVIDERS.get(name.strip().lower())
        if found is None:
            raise UsageError(
                f"There is no provider {name!r}. Choose from {', '.join(PROVIDERS)}, "
                "or give base_url= for any other OpenAI-compatible server."
            )
        if unknown := overrides.keys() - vars(found).keys():
            raise UsageError(f"Provider has no field {unknown.pop()!r}. It has {', '.join(vars(found))}.")
        return replace(found, **overrides) if overrides else found

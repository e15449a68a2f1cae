"""Translates `thinking=` into the request fields that each provider and protocol uses for it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from toolwire.core.conversation import Json
from toolwire.core.errors import UsageError
from toolwire.core.providers.catalog import family_of
from toolwire.core.providers.description import Provider

# For servers that take a number of tokens and no effort. Anthropic's least is 1,024.
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 30720}
_LEAST_BUDGET = _BUDGETS["minimal"]
EFFORTS = tuple(_BUDGETS)


def with_thinking(provider: Provider, model: str, thinking: bool | str | None) -> Provider:
    """The provider's rules for this `thinking` setting. Several refuse to force a call while thinking."""
    if thinking is False and provider.choices_unthinking:
        return replace(provider, tool_choices=provider.choices_unthinking)
    if thinking and provider.api == "messages" and not provider.self_hosted:
        refused = dict.fromkeys(provider.refused_while_thinking)
        choices = provider.tool_choices
        if not _is_adaptive_claude(model):
            choices = ("none",) if "none" in choices else ()
        return replace(
            provider, tool_choices=choices, renamed_options={**provider.renamed_options, **refused}
        )
    return provider


def thinking_fields(provider: Provider, model: str, thinking: bool | str) -> Json:
    """The fields of the request's body. Raises `UsageError` where the model cannot do as asked."""
    effort = thinking if isinstance(thinking, str) else None
    if thinking is False and provider.always_thinks:
        raise UsageError(f"{model} always thinks. Leave thinking=False out, or give an effort such as 'low'.")
    if provider.thinking_words is None:
        if thinking is False and not provider.self_hosted:  # A hosted model with no switch does not think.
            return {}
        raise UsageError(
            f"No way is known to set thinking for {model} on {provider.name}. "
            "Leave thinking= out, and pass the server's own field in extra_body=."
        )
    if effort and provider.thinking_words == "adaptive":
        raise UsageError(f"{provider.name} has no efforts of thinking. Pass thinking=True or False.")
    level = effort or (provider.thinking_effort if thinking else "none")
    if provider.api == "ollama":
        return {"reasoning_effort": thinking}
    if provider.api == "responses":
        return {"reasoning": {"effort": level}}
    if provider.api == "messages":
        return _for_messages(provider, model, thinking, effort)
    efforts = {"reasoning_effort": effort} if effort else {}
    match provider.thinking_words:
        case "switch" if provider.always_thinks:
            return efforts
        case "switch":
            return {"thinking": {"type": "enabled" if thinking else "disabled"}, **efforts}
        case "adaptive":
            return {"thinking": {"type": "adaptive" if thinking else "disabled"}}
        case "enable_thinking":
            return {
                "enable_thinking": bool(thinking),
                **({"thinking_budget": _BUDGETS[effort]} if effort else {}),
            }
        case "reasoning":
            return {"reasoning": {"effort": effort} if effort else {"enabled": thinking}}
        case "template":  # DeepSeek's and Kimi's templates read `thinking`, and the others `enable_thinking`.
            return {
                "chat_template_kwargs": dict.fromkeys(("enable_thinking", "thinking"), bool(thinking)),
                **efforts,
            }
    return {"reasoning_effort": level}


def with_budget_below(thinking: Any, cap: int) -> Any:
    """The `thinking` field of the Messages protocol, with its budget lowered to fit under `cap`.

    The budget counts towards `max_tokens` and has a minimum. If even that does not fit, thinking is off.
    """
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    if type(budget) is not int or budget < cap:
        return thinking
    if cap <= _LEAST_BUDGET:
        return {"type": "disabled"}
    return {**thinking, "budget_tokens": max(_LEAST_BUDGET, cap // 2)}


def nearest_effort(effort: str, levels: Collection[str]) -> str:
    """The level nearest to `effort`. A tie goes up: "high" among low, medium and xhigh gives xhigh."""
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort) - 0.1))


def _for_messages(provider: Provider, model: str, thinking: bool | str, effort: str | None) -> Json:
    if not thinking:
        return {"thinking": {"type": "disabled"}}
    efforts = {"output_config": {"effort": "low" if effort == "minimal" else effort}} if effort else {}
    if provider.thinking_words == "adaptive" or _is_adaptive_claude(model):
        return {"thinking": {"type": "adaptive"}, **efforts}
    return {"thinking": {"type": "enabled", "budget_tokens": _BUDGETS[effort or "medium"]}}


def _is_adaptive_claude(model: str) -> bool:
    """Whether the model is a Claude that takes "adaptive" thinking in place of a token budget."""
    lineage = family_of(model).lineage
    return "claude" in lineage and "claude-budget" not in lineage

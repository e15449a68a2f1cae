"""Arguments under names that a provider takes: `weight>` goes out as `weight__c0a1f3`, and comes back."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from toolwire.core.conversation import Message, Tool, ToolCall
from toolwire.core.providers.schemas import property_names, with_keys_renamed

_LEGAL_ARGUMENT = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_ILLEGAL_IN_ARGUMENT = re.compile(r"[^a-zA-Z0-9_.-]")


def legal_argument_names(tools: list[Tool]) -> dict[str, str]:
    """The name that goes out for each illegal one. Its digest keeps it apart from all other keys."""
    names = (
        name
        for tool in tools
        if isinstance(tool.parameters, dict)
        for name in property_names(tool.parameters)
    )
    return {
        name: _legal_argument_name(name)
        for name in names
        if isinstance(name, str) and not _LEGAL_ARGUMENT.fullmatch(name)
    }


def tool_with(names: Mapping[str, str], tool: Tool) -> Tool:
    return (
        replace(tool, parameters=with_keys_renamed(tool.parameters, names))
        if isinstance(tool.parameters, dict)
        else tool
    )


def message_with(names: Mapping[str, str], message: Message) -> Message:
    """The message with the keys in its calls renamed, at any depth."""
    parts = list(message.parts)
    for at, call in enumerate(parts):
        if isinstance(call, ToolCall) and (args := _renamed(call.args, names)) != call.args:
            parts[at] = ToolCall(call.id, call.name, args, call.repairs, call.provider_fields)
    return replace(message, parts=parts)


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _renamed(item, names) for key, item in value.items()}
    return [_renamed(item, names) for item in value] if isinstance(value, list) else value


def _legal_argument_name(name: str) -> str:
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:6]
    return f"{_ILLEGAL_IN_ARGUMENT.sub('_', name)[:57]}_{digest}"

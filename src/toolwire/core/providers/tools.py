"""Tools as a provider takes them: legal, distinct names and rewritten schemas."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from toolwire.core.conversation import Message, Tool, ToolCall
from toolwire.core.providers.description import Provider
from toolwire.core.providers.schemas import property_names, rewrite_schema, with_keys_renamed

_LONGEST_NAME = 64
# A letter or "_" first: Moonshot and Gemini refuse a name that starts with a digit.
_LEGAL = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")
_ILLEGAL_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")


def legal_name(name: str, *, distinct: bool = False) -> str:
    """A name that every provider takes: `db.search` becomes `db_search`.

    A digest of the name is added if `distinct` is set, or if the name is not ASCII or is too long.
    """
    if _LEGAL.fullmatch(name):
        return name
    plain = _ILLEGAL_CHARACTER.sub("_", name) or "unnamed"
    plain = plain if _LEGAL.match(plain) else f"_{plain}"
    if not distinct and name.isascii() and len(plain) <= _LONGEST_NAME:
        return plain
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    if len(plain) > _LONGEST_NAME - 9:  # In `server.group.verb`, the end matters most.
        plain = f"{plain[:20]}_{plain[-34:]}"
    return f"{plain}_{digest}"


def fit_tools(tools: list[Tool], provider: Provider) -> list[Tool]:
    """The tools with the names and schemas that the provider takes. Their order changes no name."""
    names = _legal_names([tool.name for tool in tools if tool.is_function]) if provider.strict_names else {}
    fitted = []
    for tool in tools:
        if not tool.is_function:
            fitted.append(tool)
            continue
        name, schema = names.get(tool.name, tool.name), tool.parameters
        if provider.schema_rules:
            schema = rewrite_schema(schema, provider.schema_rules)
        is_same = name == tool.name and schema == tool.parameters
        fitted.append(tool if is_same else replace(tool, name=name, parameters=schema))
    return fitted


def _legal_names(names: list[str]) -> dict[str, str]:
    """The legal name for each name. Names that would collide get a digest."""
    by_legal_name: dict[str, set[str]] = {}
    for name in names:
        by_legal_name.setdefault(legal_name(name), set()).add(name)
    return {
        name: legal_name(name, distinct=len(same) > 1) for same in by_legal_name.values() for name in same
    }


# Arguments under names that a provider takes: `weight>` goes out as `weight__c0a1f3`, and comes back.

_LEGAL_ARGUMENT = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_ILLEGAL_IN_ARGUMENT = re.compile(r"[^a-zA-Z0-9_.-]")


def legal_argument_names(tools: list[Tool]) -> dict[str, str]:
    """The name to send for each illegal argument name. A digest keeps it distinct from other keys."""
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
    """The tool with the properties of its schema renamed, at any depth."""
    if not isinstance(tool.parameters, dict):
        return tool
    return replace(tool, parameters=with_keys_renamed(tool.parameters, names))


def message_with(names: Mapping[str, str], message: Message) -> Message:
    """The message with the keys in its calls renamed, at any depth."""
    parts = list(message.parts)
    for index, call in enumerate(parts):
        if isinstance(call, ToolCall) and (args := _renamed(call.args, names)) != call.args:
            parts[index] = ToolCall(call.id, call.name, args, call.repairs, call.provider_fields)
    return replace(message, parts=parts)


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _renamed(item, names) for key, item in value.items()}
    return [_renamed(item, names) for item in value] if isinstance(value, list) else value


def _legal_argument_name(name: str) -> str:
    digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:6]
    return f"{_ILLEGAL_IN_ARGUMENT.sub('_', name)[:57]}_{digest}"

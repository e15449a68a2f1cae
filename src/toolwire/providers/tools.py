"""Tools as a provider takes them: legal, distinct names and rewritten schemas."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from toolwire.conversation import Json
from toolwire.errors import UsageError
from toolwire.providers.description import Provider
from toolwire.providers.schemas import rewrite_schema

_LONGEST_NAME = 64
# A letter or "_" first: Moonshot and Gemini refuse a name that starts with a digit.
_LEGAL = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")
_ILLEGAL_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")


@dataclass(frozen=True, slots=True)
class FittedTools:
    """A request's tools on their way out.

    Attributes:
        declared: What the provider gets.
        named: The tools under their outgoing names, with their own schemas, by which arguments are read.
        names: The outgoing name of each function.
    """

    declared: list[Json]
    named: list[Json]
    names: dict[str, str]


def function_tools(tools: Iterable[Any] | None) -> list[Json]:
    """Tools of any protocol, with each function in the nested shape of chat completions."""
    found = []
    for tool in tools or ():
        if not isinstance(tool, Mapping):
            raise UsageError(
                f"tools must be OpenAI function schemas (dicts), not {type(tool).__name__}. "
                "langchain_core.utils.function_calling.convert_to_openai_tool makes one."
            )
        function = tool.get("function", tool)
        if "input_schema" not in tool and tool.get("type", "function") != "function":
            found.append(dict(tool))  # One of the server's own, such as {"type": "web_search"}.
        elif not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise UsageError(f"A tool's schema has no name: {repr(tool)[:200]}")
        elif function is tool:
            flat = {
                "parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"
            }
            found.append({"type": "function", "function": flat})
        else:
            found.append({"type": "function", **tool})
    return found


def legal_name(name: str, *, distinct: bool = False) -> str:
    """`db.search` as `db_search`. With `distinct`, or if much is lost, a digest of the name is added."""
    if _LEGAL.fullmatch(name):
        return name
    plain = _ILLEGAL_CHARACTER.sub("_", name) or "unnamed"
    plain = plain if _LEGAL.match(plain) else f"_{plain}"
    if not distinct and name.isascii() and len(plain) <= _LONGEST_NAME:
        return plain
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    if len(plain) > _LONGEST_NAME - 9:  # The end of `server.group.verb` says most.
        plain = f"{plain[:20]}_{plain[-34:]}"
    return f"{plain}_{digest}"


def fit_tools(tools: list[Json], provider: Provider) -> FittedTools:
    """The same tools always give the same result, whatever their order."""
    names = {tool["function"]["name"]: tool["function"]["name"] for tool in tools if "function" in tool}
    if provider.strict_names:
        sharers: dict[str, list[str]] = {}
        for name in names:
            sharers.setdefault(legal_name(name), []).append(name)
        names = {name: legal_name(name, distinct=len(same) > 1) for same in sharers.values() for name in same}
    declared, named = [], []
    for tool in tools:
        own = sent = tool
        if function := tool.get("function"):
            if names[function["name"]] != function["name"]:
                own = sent = {**tool, "function": {**function, "name": names[function["name"]]}}
            schema = function.get("parameters")
            if (
                provider.schema_rules
                and (rewritten := rewrite_schema(schema, provider.schema_rules)) != schema
            ):
                sent = {**own, "function": {**own["function"], "parameters": rewritten}}
        declared.append(sent)
        named.append(own)
    return FittedTools(declared, named, names)

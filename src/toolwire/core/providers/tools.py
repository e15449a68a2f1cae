"""Tools as a provider takes them: legal, distinct names and rewritten schemas."""

import hashlib
import re
from dataclasses import replace

from toolwire.core.conversation import Tool
from toolwire.core.providers.description import Provider
from toolwire.core.providers.schemas import rewrite_schema

_LONGEST_NAME = 64
# A letter or "_" first: Moonshot and Gemini refuse a name that starts with a digit.
_LEGAL = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")
_ILLEGAL_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")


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


def fit_tools(tools: list[Tool], provider: Provider) -> list[Tool]:
    """The tools as the provider gets them. The same tools always give the same, whatever their order."""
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
    sharers: dict[str, set[str]] = {}
    for name in names:
        sharers.setdefault(legal_name(name), set()).add(name)
    return {name: legal_name(name, distinct=len(same) > 1) for same in sharers.values() for name in same}

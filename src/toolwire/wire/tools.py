"""The tools that a reply may call."""

from collections.abc import Iterable, Mapping
from typing import Any

from toolwire.errors import UsageError


def as_openai_tools(tools: Iterable[Any] | None) -> list[dict[str, Any]]:
    """Function tools in OpenAI's nested shape; a bare `{"name", "parameters"}` is taken too."""
    found = []
    for tool in tools or ():
        if not isinstance(tool, Mapping):
            raise UsageError(
                f"tools must be OpenAI function schemas (dicts), not {type(tool).__name__}. "
                "langchain_core.utils.function_calling.convert_to_openai_tool makes one."
            )
        function = tool.get("function", tool)
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            found.append({"type": "function", "function": function})
        elif tool.get("type", "function") == "function":
            raise UsageError(f"A tool's schema has no name: {repr(tool)[:200]}")
    return found


def parameters_by_name(tools: list[dict[str, Any]]) -> dict[str, Mapping[str, Any]]:
    functions = (tool["function"] for tool in tools)
    return {function["name"]: function.get("parameters") or {} for function in functions}

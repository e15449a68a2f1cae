"""A LangChain tool as the dict that is bound, with what the tool accepts beyond its schema."""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, create_schema_from_function
from langchain_core.tools import Tool as TextTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, ValidationError

from toolwire.arguments.schema import follow
from toolwire.conversation import Json
from toolwire.tools import BoundTool

_MOST_INLINED = 20_000
_RUNTIME = "runtime"  # `ToolNode` injects it by its name, though the schema shows it.


def bound_dict(tool: Any, strict: bool | None = None) -> Json:
    """A server's own tool, such as `{"type": "web_search"}`, stays as it is."""
    bound = _converted(tool, strict)
    if isinstance(tool, BaseTool) and (tool.extras or {}).get("defer_loading"):
        bound["defer_loading"] = True  # The server offers it only once its own search has found it.
    return bound


def _converted(tool: Any, strict: bool | None) -> Json:
    if isinstance(tool, dict):
        is_servers = tool.get("type") not in (None, "function", "object") and "input_schema" not in tool
        return tool if is_servers else convert_to_openai_tool(tool, strict=strict)
    if not (isinstance(tool, BaseTool) and isinstance(tool.args_schema, dict)):
        return BoundTool(convert_to_openai_tool(tool, strict=strict), partial(_accepts, tool))
    if _can_be_inlined(tool.args_schema):
        return convert_to_openai_tool(tool, strict=strict)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.args_schema}
    return {"type": "function", "function": function}


def _can_be_inlined(schema: Json) -> bool:
    """LangChain inlines each `$ref`, without bound, and raises on one that leads nowhere."""
    waiting: list[tuple[Any, tuple[str, ...]]] = [(schema, ())]
    for _ in range(_MOST_INLINED):
        if not waiting:
            return True
        node, inside = waiting.pop()
        if isinstance(node, dict) and "$ref" in node and (pointer := node["$ref"]) not in inside:
            if not isinstance(target := isinstance(pointer, str) and follow(pointer, schema), dict):
                return False
            if "%" in pointer or "~" in pointer:  # LangChain reads no escapes.
                return False
            waiting.append((target, (*inside, pointer)))
        children = node.values() if isinstance(node, dict) else node
        waiting += [(child, inside) for child in children if isinstance(child, dict | list)]
    return False


def _accepts(tool: Any, args: Json, undeclared: set[str]) -> bool:
    """Whether the tool would run on these arguments, and ignore none of the `undeclared` keys."""
    if isinstance(tool, TextTool) and not tool.args_schema:
        return [type(value) for value in args.values()] == [str]  # Its one text, under any key.
    try:
        model, injected, function = _described(tool)
        if not issubclass(model, BaseModel):
            return bool(model.parse_obj(args)) and not undeclared  # Pydantic 1.
        injected &= set(model.model_fields)
        given = {key: value for key, value in args.items() if key not in injected}
        if any(error["loc"][:1] not in zip(injected) for error in _errors(model, given, None)):
            return False
        takes_others = model.model_config.get("extra") == "allow" or _gathers_others(function, model)
        ignored = (e["loc"] for e in _errors(model, given, "forbid") if e["type"] == "extra_forbidden")
        return not any(path[-1] in undeclared and (path[1:] or not takes_others) for path in ignored)
    except Exception:  # A validator of the user's may raise anything, and a TypedDict has no model.
        return False


def _described(tool: Any) -> tuple[Any, set[str], Any]:
    """The model of the tool's arguments, the names of the injected ones, and its function."""
    if isinstance(tool, type):
        return tool, set(), None
    if not isinstance(tool, BaseTool):
        return create_schema_from_function("Arguments", tool, include_injected=False), {_RUNTIME}, tool
    model: Any = tool.get_input_schema()
    function = tool.func or tool.coroutine if isinstance(tool, StructuredTool) else tool._run
    return model, set(getattr(model, "model_fields", ())) - set(tool.args) | {_RUNTIME}, function


def _errors(model: type[BaseModel], args: Json, extra: Any) -> Iterator[Any]:
    try:
        model.model_validate(deepcopy(args), extra=extra)  # A validator may change what it is given.
    except ValidationError as error:
        yield from error.errors()


def _gathers_others(function: Any, model: type[BaseModel]) -> bool:
    """Whether the model was made from a function with `**kwargs`, and was not written by hand."""
    parameters = inspect.signature(function).parameters.values() if function else ()
    return any(each.kind is each.VAR_KEYWORD and each.name in model.model_fields for each in parameters)

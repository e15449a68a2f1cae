"""A LangChain tool as the dict that is bound, with what the tool accepts beyond its schema."""

import inspect
import re
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, create_schema_from_function
from langchain_core.tools import Tool as TextTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, ValidationError, create_model
from typing_extensions import is_typeddict

from toolwire.core.arguments.schema import References
from toolwire.core.arguments.validation import Path, without_keys
from toolwire.core.conversation import Json
from toolwire.core.tools import BoundTool

_EXTRAS = ("allowed_callers", "cache_control", "eager_input_streaming", "input_examples")
_MOST_INLINED = 20_000
_RUNTIME = "runtime"  # `ToolNode` injects it by its name, though the schema shows it.


def bound_dict(tool: Any, strict: bool | None = None) -> Json:
    """The dict that `bind_tools` stores. A server-side tool, such as `{"type": "web_search"}`, is kept."""
    bound = _converted(tool, strict)
    extras = tool.extras or {} if isinstance(tool, BaseTool) else {}
    if extras.get("defer_loading"):
        bound["defer_loading"] = True  # The server offers it only once its own search has found it.
    if known := {name: extras[name] for name in _EXTRAS if name in extras}:
        bound["extras"] = known  # Each protocol gets what it can use of them, as the request is fitted.
    return bound


def _converted(tool: Any, strict: bool | None) -> Json:
    if isinstance(tool, dict):
        is_servers = tool.get("type") not in (None, "function", "object") and "input_schema" not in tool
        return tool if is_servers else convert_to_openai_tool(tool, strict=strict)
    if not (isinstance(tool, BaseTool) and isinstance(tool.args_schema, dict)):
        converted = convert_to_openai_tool(tool, strict=strict)
        return converted if is_typeddict(tool) else BoundTool(converted, partial(_accepts, tool))
    if _can_be_inlined(tool.args_schema):
        return convert_to_openai_tool(tool, strict=strict)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.args_schema}
    return {"type": "function", "function": function}


def _can_be_inlined(schema: Json) -> bool:
    """LangChain inlines each `$ref`, without bound, and raises on one that leads nowhere."""
    waiting: list[tuple[Any, tuple[str, ...]]] = [(schema, ())]
    references = References(schema)
    for _ in range(_MOST_INLINED):
        if not waiting:
            return True
        node, inside = waiting.pop()
        if isinstance(node, dict) and "$ref" in node and (pointer := node["$ref"]) not in inside:
            if not isinstance(target := references.target(pointer), dict):
                return False
            if not re.fullmatch(r"#(/[^%~]*)?", pointer):  # LangChain reads no escapes and no anchors.
                return False
            waiting.append((target, (*inside, pointer)))
        children = node.values() if isinstance(node, dict) else node
        waiting += [(child, inside) for child in children if isinstance(child, dict | list)]
    return False


def _accepts(tool: Any, args: Json, undeclared: list[Path]) -> bool | str:
    """See `Tool.accepts`."""
    if isinstance(tool, TextTool) and not tool.args_schema:
        return [type(value) for value in args.values()] == [str]  # It takes one string, under any key.
    try:
        model, injected, function = _described(tool)
        if not issubclass(model, BaseModel):
            return bool(model.parse_obj(args)) and not undeclared  # Pydantic 1.
        if _takes_any_keyword(function, model):
            undeclared = [path for path in undeclared if len(path) > 1]
        if injected := injected & set(model.model_fields):
            optional: Any = dict.fromkeys(injected, (Any, None))
            model = create_model(model.__name__, __base__=model, **optional)
        # `ToolNode` overwrites whatever a model gives for an injected argument.
        args = {key: value for key, value in args.items() if key not in injected}
        undeclared = [path for path in undeclared if path[0] not in injected]
        _validated(model, args)
        return not _drops_any(model, args, undeclared)
    except ValidationError as error:
        return _authors_message(tool, error) or False
    except Exception:  # A validator of the user's may raise anything.
        return False


def _validated(model: type[BaseModel], args: Json, extra: Any = None) -> Json:
    instance = model.model_validate(deepcopy(args), extra=extra)  # A validator may change what it is given.
    return instance.model_dump(exclude_unset=True, warnings=False)


def _drops_any(model: type[BaseModel], args: Json, undeclared: list[Path]) -> bool:
    """Whether validation silently drops one of these keys: the result is then the same without that key.

    A key that an alias or a validator reads does change the result, though the schema does not list it.
    """
    unknown = set()
    try:
        _validated(model, args, extra="forbid")
    except ValidationError as error:
        unknown = {each["loc"][-1] for each in error.errors() if each["type"] == "extra_forbidden"}
    by_place: dict[Path, list[Path]] = {}  # The same key in each row of an array is tried once.
    for path in undeclared:
        if path[-1] in unknown:
            by_place.setdefault(tuple(step for step in path if isinstance(step, str)), []).append(path)
    if not by_place:
        return False
    whole = _validated(model, args)
    if whole != _validated(model, args):  # It holds a value such as the time, so no comparison can tell.
        return True
    for paths in by_place.values():
        with suppress(Exception):  # Validation fails without the key, so it is not dropped.
            if _validated(model, without_keys(args, paths)) == whole:
                return True
    return False


def _authors_message(tool: Any, error: ValidationError) -> str:
    """What the tool's author wants the model to read: `handle_validation_error`, or a validator's words."""
    handler = getattr(tool, "handle_validation_error", None)
    if callable(handler):
        return str(handler(error))
    if isinstance(handler, str):
        return handler
    tool_messages = (
        each["msg"] for each in error.errors() if each["type"] in ("value_error", "assertion_error")
    )
    return "; ".join(dict.fromkeys(tool_messages))


def _described(tool: Any) -> tuple[Any, set[str], Any]:
    """The model of the tool's arguments, the names of the injected ones, and its function."""
    if isinstance(tool, type):
        return tool, set(), None
    if not isinstance(tool, BaseTool):
        return create_schema_from_function("Arguments", tool, include_injected=False), {_RUNTIME}, tool
    model: Any = tool.get_input_schema()
    function = tool.func or tool.coroutine if isinstance(tool, StructuredTool) else tool._run
    return model, set(getattr(model, "model_fields", ())) - set(tool.args) | {_RUNTIME}, function


def _takes_any_keyword(function: Any, model: type[BaseModel]) -> bool:
    """Whether the model was made from a function with `**kwargs`, and was not written by hand."""
    parameters = inspect.signature(function).parameters.values() if function else ()
    return any(each.kind is each.VAR_KEYWORD and each.name in model.model_fields for each in parameters)

"""Tools and tool choices: read from any protocol's shape, found by name, and written as dicts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from toolwire.core.conversation import Acceptor, Json, Opaque, Request, Tool, ToolChoice
from toolwire.core.errors import UsageError

_CHOICES = {
    "auto": ToolChoice("auto"),
    "none": ToolChoice("none"),
    "any": ToolChoice("required"),
    "required": ToolChoice("required"),
}
_READ_KEYS = frozenset({"type", "name", "description", "parameters", "input_schema"})
_OUTER_KEYS = frozenset({"type", "function"})

_LONGEST_NAME = 512
_TOOLS_SHOWN = 40
_MARKER = (
    r'<\|[\w/"]{1,40}\|?>|<\w{1,40}\|>|</?[|｜][\w▁|｜ ]{1,40}>|\[(?:ARGS|CALL_ID|TOOL_CALLS)\]'
    r"|\]<\]minimax\[>\["
    r"|</?(?:\w+:)?(?:tool_calls?|function(?:_calls?)?|invoke|parameter|arg_key|arg_value|think)\b>?"
)
_LEADING_MARKERS = re.compile(rf"\A(?:(?:{_MARKER})[\s=]*)+")
# Only the words of a Harmony header may follow a marker, as in "stock<|channel|>commentary json".
# Any other text, as in "stock<arg_key>item</arg_key>", may be arguments that the server lost.
_HEADER_WORD = "commentary|analysis|final|assistant|json"
_TRAILING_MARKERS = re.compile(rf'(?:"?>|\s*(?:{_MARKER}))(?:\s|{_MARKER}|{_HEADER_WORD})*+\Z')
# Kimi numbers its calls: "functions.stock:0".
_NAMESPACE = re.compile(r"functions\.(.+?)(?::\d+)?", re.IGNORECASE)


class BoundTool(dict[str, Any]):
    """A tool's dict that also carries `Tool.accepts`. It is written, compared and stored as a plain one."""

    def __init__(self, fields: Json, accepts: Acceptor) -> None:
        super().__init__(fields)
        self.accepts = accepts

    def __deepcopy__(self, memo: Any) -> "BoundTool":
        return BoundTool(deepcopy(dict(self), memo), self.accepts)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def read_tools(tools: Iterable[Any] | None) -> list[Tool]:
    return [_read_tool(tool) for tool in tools or ()]


def changed_tools(request: Request) -> list[Tool]:
    """The tools that are on offer now. In Messages, a system turn can define, add or remove one."""
    turns = (message for message in request.messages if message.role == "system")
    blocks = [part.value for turn in turns for part in turn.parts if type(part) is Opaque]
    if not blocks:
        return request.tools
    tools, removed = {tool.name: tool for tool in request.tools}, set[str]()
    for block in blocks:
        if not isinstance(change := block.get("tool"), dict):
            continue
        name = str(change.get("name"))
        if "definition" in change:
            defined = _read_tool(change["definition"])
            name = defined.name
            tools[name] = defined
        if block.get("type") == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
    return [tool for name, tool in tools.items() if name not in removed]


def read_choice(choice: Any, tools: Sequence[Tool]) -> ToolChoice | None:
    """A choice in LangChain's spelling or in any protocol's."""
    if choice is None or isinstance(choice, bool):
        return _CHOICES["required"] if choice else None
    name = choice.get("function", choice).get("name") if isinstance(choice, dict) else choice
    word = choice.get("type") if isinstance(choice, dict) and not name else choice
    if isinstance(word, str) and word in _CHOICES:
        return _CHOICES[word]
    names = [tool.name for tool in tools if tool.is_function]
    if name not in names:
        raise UsageError(f"tool_choice {choice!r} is none of 'auto', 'none', 'any' or the tools {names}.")
    return ToolChoice("required", name)


def function_dict(tool: Tool) -> Json:
    """`{"name": ..., "description": ..., "parameters": ...}`, with what else describes the function."""
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return function | tool.fields if tool.fields else function


def tool_dict(tool: Tool) -> Json:
    """The shape of chat completions, which chat templates and users' functions read too."""
    if not tool.is_function:
        return tool.fields or {}
    written = {"type": "function", "function": function_dict(tool), **(tool.marks or {})}
    return BoundTool(written, tool.accepts) if tool.accepts else written


def choice_dict(choice: ToolChoice | None) -> str | Json | None:
    if choice and choice.name:
        return {"type": "function", "function": {"name": choice.name}}
    return choice.mode if choice else None


def bound_name(name: str, schemas: Mapping[str, Any]) -> str:
    """The one tool in `schemas` that `name` means, or else `name` unchanged. Similar names never count.

    White space, `functions.`, the markers of a format and letter case are ignored.
    """
    if name in schemas or len(name) > _LONGEST_NAME:
        return name
    spellings = list(_without_wrappers(name))
    if exact := next((spelling for spelling in spellings if spelling in schemas), None):
        return exact
    lowered = {spelling.lower() for spelling in spellings}
    matches = [bound for bound in schemas if bound.lower() in lowered]
    return matches[0] if len(matches) == 1 else name


def no_such_tool(name: str, tools: Iterable[str]) -> str:
    """The reason for refusing a call to a tool that is not bound."""
    listed = ", ".join(list(tools)[:_TOOLS_SHOWN])
    offer = f"the tools are {listed}" if listed else "no tool is on offer"
    return f"there is no tool called {name[:_LONGEST_NAME]!r}; {offer}"


def _without_wrappers(name: str) -> Iterator[str]:
    """The name with more and more stripped from it: white space, markers, "functions.", and ":0".

    Each stage is yielded, since a tool may really be called "functions.list".
    """
    name = name.strip()
    yield name
    name = _TRAILING_MARKERS.sub("", _LEADING_MARKERS.sub("", name))
    yield name
    if inner := _NAMESPACE.fullmatch(name):
        yield name.partition(".")[2]
        yield inner[1]


def _read_tool(tool: Any) -> Tool:
    if not isinstance(tool, dict | Mapping):
        raise UsageError(
            f"tools must be OpenAI function schemas (dicts), not {type(tool).__name__}. "
            "langchain_core.utils.function_calling.convert_to_openai_tool makes one."
        )
    if "input_schema" not in tool and tool.get("type", "function") != "function":
        return Tool(str(tool["type"]), fields=dict(tool), is_function=False)
    function = tool.get("function", tool)
    if not (isinstance(function, dict | Mapping) and isinstance(function.get("name"), str)):
        raise UsageError(f"A tool's schema has no name: {repr(tool)[:200]}")
    return Tool(
        function["name"],
        function.get("description"),
        function.get("parameters", function.get("input_schema")),
        _unread_fields(function, _READ_KEYS),
        None if function is tool else _unread_fields(tool, _OUTER_KEYS),
        accepts=tool.accepts if type(tool) is BoundTool else None,
    )


def _unread_fields(given: Mapping[str, Any], read: frozenset[str]) -> Json | None:
    return None if read.issuperset(given) else {key: given[key] for key in given if key not in read}

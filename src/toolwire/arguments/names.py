"""Which bound tool a model means by a name. Similar names never count."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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


def bound_name(name: str, schemas: Mapping[str, Any]) -> str:
    """The one tool in `schemas` that `name` means, or else `name` unchanged.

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
    return f"there is no tool called {name[:_LONGEST_NAME]!r}; " + (
        f"the tools are {listed}" if listed else "no tool is on offer"
    )


def _without_wrappers(name: str) -> Iterator[str]:
    """The name as each wrapper comes off, since a tool may really be called "functions.list"."""
    yield (name := name.strip())
    yield (name := _TRAILING_MARKERS.sub("", _LEADING_MARKERS.sub("", name)))
    if inner := _NAMESPACE.fullmatch(name):
        yield name.partition(".")[2]
        yield inner[1]

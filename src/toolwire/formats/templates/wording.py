"""The words with which a template presents tools, since those are what its model was trained on."""

import json
import re
from functools import lru_cache

from toolwire.core.errors import UsageError
from toolwire.formats.templates.samples import ASKED, QUESTION, SYSTEM, common_end, common_start
from toolwire.formats.templates.sandbox import render
from toolwire.formats.templates.turns import turn_tags

_ROLE_LINE = re.compile(r"\A\s*(?:system|developer|user)\b")
# Enough text to hold a whole marker.
_MARGIN = 200


@lru_cache(maxsize=32)
def tool_instructions(source: str, tools_as_json: str) -> str:
    """The text that tools add to the prompt, without markers of turns. Empty if the template has none."""
    tools = json.loads(tools_as_json)
    for tool in tools:  # Some templates fail on a tool that lacks these.
        tool["function"].setdefault("description", "")
        tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
    messages = [{"role": "system", "content": SYSTEM}, ASKED]
    try:
        with_tools = render(source, messages=messages, tools=tools, add_generation_prompt=True)
        without = render(source, messages=messages, add_generation_prompt=True)
        edges = "|".join(map(re.escape, (SYSTEM, QUESTION, *turn_tags(source))))
    except UsageError:
        return ""
    text = _ROLE_LINE.sub("", max(re.split(edges, _added(with_tools, without)), key=len)).strip()
    return text if all(tool["function"]["name"] in text for tool in tools) else ""


def _added(longer: str, shorter: str) -> str:
    """The part of `longer` between the start and the end that it shares with `shorter`."""
    start = len(common_start(longer[: len(shorter) + _MARGIN], shorter))
    longer, shorter = longer[start:], shorter[start:]
    return longer.removesuffix(common_end(longer[-len(shorter) - _MARGIN :], shorter))

"""What a template writes outside its calls: thinking, results, turns and the words that present the tools."""

import json
import re
from functools import lru_cache

from toolwire.core.errors import UsageError
from toolwire.formats.description import ThinkingMarkup
from toolwire.formats.templates.samples import (
    ANSWER,
    MARKER,
    NAME,
    QUESTION,
    RESULT,
    SYSTEM,
    TAG,
    THOUGHT,
    TWO_STRINGS,
    USER_MESSAGE,
    Sampler,
    common_end,
    common_start,
    is_marker,
    tokens,
)
from toolwire.formats.templates.sandbox import RenderingError, render

# The markup of a template outside its calls: thinking, the answer's wrapping, results and turns.

# A marker, perhaps with a word behind it, as in Gemma's "<|channel>thought".
_LAST_MARKER = re.compile(rf"({MARKER.pattern}\w{{0,20}})\s*\Z")
_FIRST_MARKER = re.compile(rf"\s*({MARKER.pattern})")
_CLOSING_TAG = re.compile(r"<[|｜]?/[^<>\s]{1,40}>|\[/\w{1,40}\]")
_MOST_PAIRS_TRIED = 24


def thinking_of(sampler: Sampler) -> ThinkingMarkup | None:
    """The markers around reasoning, if the template shows them."""
    before_answer = _LAST_MARKER.search(
        sampler.after_question(sampler.message(content=ANSWER)).split(ANSWER)[0]
    )
    for calls, content in (((), ANSWER), ([TWO_STRINGS], "")):
        sample = sampler.reply(calls, content, THOUGHT)
        before, found, after = (sample.prompt_tail + sample.text).partition(THOUGHT)
        opener, closer = _LAST_MARKER.search(before), _FIRST_MARKER.match(after)
        if found and opener and closer and not (before_answer and before_answer[1] == opener[1]):
            return ThinkingMarkup(opener[1], (closer[1],))
    return _thinking_without_reasoning_field(sampler)


def _thinking_without_reasoning_field(sampler: Sampler) -> ThinkingMarkup | None:
    """A pair of tags that the prompt opens, or whose text the template removes from an earlier answer."""
    header = sampler.reply(content=ANSWER).prompt_tail
    prompts = (sampler.prompt(), sampler.prompt(enable_thinking=True, thinking=True))
    for closer in list(dict.fromkeys(_CLOSING_TAG.findall(sampler.source)))[:_MOST_PAIRS_TRIED]:
        opener = closer.replace("/", "", 1)
        earlier = sampler.after_question(
            sampler.message(content=opener + THOUGHT + closer + ANSWER), USER_MESSAGE
        )
        is_removed = ANSWER in earlier and THOUGHT not in earlier
        is_opened = not header.rstrip().endswith(opener) and any(
            prompt.rstrip().endswith(opener) for prompt in prompts
        )
        is_left_empty = any(opener + closer in "".join(text.split()) for text in (*prompts, earlier))
        if is_removed or is_opened or is_left_empty:
            return ThinkingMarkup(opener, (closer,))
    return None


def answer_markers(sampler: Sampler, thinking: ThinkingMarkup | None) -> tuple[list[str], list[str]]:
    """The markers that the model writes before an answer, and those after it, apart from thinking's own."""
    before: list[str] = []
    after: list[str] = []
    for thought in ("", THOUGHT):
        start, found, end = sampler.reply(content=ANSWER, thought=thought).text.partition(ANSWER)
        if found:
            start = start.replace(thinking.open, " ") if thinking else start
            before += MARKER.findall(start.replace(THOUGHT, " "))
            after += MARKER.findall(end)[:3]
    closers = thinking.closers if thinking else ()
    return [marker for marker in before if marker not in closers], after


def result_markup(sampler: Sampler) -> str | None:
    """The tags around a tool's result; None if the template gives results only a turn of their own."""
    call = sampler.message([TWO_STRINGS])
    result = {"role": "tool", "tool_call_id": sampler.call_id(0), "name": NAME, "content": RESULT}
    before, found, after = sampler.after_question(call, result).partition(RESULT)
    opener, closer = re.search(rf"{TAG}\s*\Z", before), re.match(rf"\s*{TAG}", after)
    if not (found and opener and closer):
        return None
    if {opener[0].strip(), closer[0].strip()} & turn_tags(sampler.source):
        return None
    return (opener[0] + "{content}" + closer[0]).replace(sampler.call_id(0), "{id}").replace(NAME, "{name}")


def turn_tags(source: str) -> set[str]:
    """The tags that start and end the turns of a conversation without tools."""
    dialogue = [USER_MESSAGE, {"role": "assistant", "content": ANSWER}, USER_MESSAGE]
    for messages in ([{"role": "system", "content": SYSTEM}, *dialogue], dialogue):
        try:
            text = render(source, messages=messages, add_generation_prompt=True)
        except RenderingError:
            continue
        # Before the question, a template may describe calls, so only the tags next to a message count there.
        start, _, rest = text.partition(QUESTION)
        nearest = [token for token in tokens(start[-200:]) if is_marker(token)][-2:]
        system = _FIRST_MARKER.match(start.partition(SYSTEM)[2])
        return set(re.findall(TAG, " ".join([*nearest, system[1] if system else "", rest[:2_000]])))
    return set()


# The words with which a template presents tools, since those are what its model was trained on.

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
    messages = [{"role": "system", "content": SYSTEM}, USER_MESSAGE]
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

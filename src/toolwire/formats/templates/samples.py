"""What a model would write, according to its template, for made-up replies, and how such texts compare."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from toolwire.formats.templates.sandbox import RenderingError, render

# Comparing rendered texts tag by tag, so that no comparison ends in the middle of a marker.

# MiniMax M3 puts "]<]minimax[>[" before each of its tags.
TAG = r"(?:\]<\]\w+\[>\[)?(?:<[^<>\n]{1,80}>|\[/?[A-Za-z][\w ]{0,40}\]|[«⟦【〈][^«⟦【〈\n]{1,40}?[»⟧】〉])"
# "<|close|>think<|sep|>", "<|start|>assistant" and "to=user<|message|>" are one marker each.
# The words of the samples, which start with "zq", are never part of one.
MARKER = re.compile(rf"(?:to=[\w{{}}]+)?{TAG}(?:assistant|(?!assistant|[Zz]q)\w{{1,40}}{TAG})?")
_TOKEN = re.compile(rf"{MARKER.pattern}|\{{\w+\}}|\w+|`+|.", re.DOTALL)


def tokens(text: str) -> list[str]:
    return _TOKEN.findall(text)


def is_marker(token: str) -> bool:
    return bool(MARKER.fullmatch(token))


def common_start(first: str, second: str) -> str:
    return "".join(_shared(tokens(first), tokens(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_shared(tokens(first)[::-1], tokens(second)[::-1])[::-1])


def _shared(first: Sequence[str], second: Sequence[str]) -> Sequence[str]:
    """The tokens with which both sequences start."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return first[:index]
    return first[: len(second)]


# What a model would write, according to its template, for made-up replies.

# Words that no template holds, so that each can be found again in what it renders.
SYSTEM, QUESTION, ANSWER, THOUGHT, RESULT = "Zqsystem", "Zqquestion", "Zqanswer", "Zqthought", "Zqresult"
NAME, DESCRIPTION = "zqtool", "Zqdescription"
KEYS, VALUES = ("zqa", "zqb"), ("Zqfirst", "Zqsecond")
NUMBER = 73519
IDS = ("zqidfirst", "zqidother")  # Mistral's templates insist on nine characters.

_TYPES = {"zqa": "string", "zqb": "string", "count": "integer", "flag": "boolean", "list": "array"}
_PROPERTIES: dict[str, Any] = {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()}
_PROPERTIES["list"]["items"] = {"type": "string"}
_PROPERTIES["map"] = {
    "type": "object",
    "description": "A value.",
    "properties": {"count": _PROPERTIES["count"]},
    "additionalProperties": {"type": "integer"},
}
PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": NAME, "description": DESCRIPTION, "parameters": PARAMETERS}}
]

Arguments = dict[str, Any]
TWO_STRINGS: Arguments = dict(zip(KEYS, VALUES, strict=True))
USER_MESSAGE = {"role": "user", "content": QUESTION}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
# A reply is a few hundred characters. More would only make the comparisons slow.
_LONGEST_SAMPLE = 8_000


class Sample(NamedTuple):
    """A reply as the model would write it, after a prompt that ends in `prompt_tail`."""

    prompt_tail: str
    text: str
    calls: Sequence[Arguments] = ()


@dataclass(frozen=True)
class Sampler:
    """Renders replies through one template, with messages in the shape that the template takes.

    Attributes:
        arguments_as_text: Whether the template expects a call's arguments as JSON text, and not as an object.
        no_content: What it expects as the content of a reply that has only calls.
        name_in_id: Whether it prints only the call's id, which then holds the name, as Kimi's does.
    """

    source: str
    arguments_as_text: bool = False
    no_content: str | None = ""
    name_in_id: bool = False

    def after_question(self, *messages: dict[str, Any], **settings: Any) -> str:
        """The text from the end of the user's question on. Empty if the template refuses the messages."""
        try:
            text = render(self.source, messages=[USER_MESSAGE, *messages], tools=TOOLS, **settings)
        except RenderingError:
            return ""
        return text.partition(QUESTION)[2][:_LONGEST_SAMPLE]

    def prompt(self, **settings: Any) -> str:
        return self.after_question(add_generation_prompt=True, **settings)

    def message(
        self, calls: Sequence[Arguments] = (), content: str = "", thought: str = ""
    ) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": content or self.no_content}
        if thought:
            message |= dict.fromkeys(_REASONING_KEYS, thought)
        if calls:
            message["tool_calls"] = [self._call(index, arguments) for index, arguments in enumerate(calls)]
        return message

    def reply(self, calls: Sequence[Arguments] = (), content: str = "", thought: str = "") -> Sample:
        """The reply with its end-of-turn markers. Its text is empty if the template refuses it."""
        settings = {"enable_thinking": True, "thinking": True} if thought else {}
        whole = self.after_question(self.message(calls, content, thought), **settings)
        tail = common_start(self.prompt(**settings), whole)
        return Sample(tail, whole[len(tail) :], calls)

    def without_end_of_turn(self, text: str, thought: str = "") -> str:
        end = self.reply(content=ANSWER, thought=thought).text.partition(ANSWER)[2]
        return text.removesuffix(common_end(text, end))

    def call_id(self, position: int) -> str:
        return f"functions.{NAME}:{position}" if self.name_in_id else IDS[position]

    def _call(self, position: int, arguments: Arguments) -> dict[str, Any]:
        given = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
        function = {"name": NAME, "arguments": given}
        return {"id": self.call_id(position), "type": "function", "function": function}


def sampler_of_calls(source: str) -> Sampler | None:
    """A sampler with which the template writes calls; None if it never does."""
    working = []
    for name_in_id, no_content, as_text in product((False, True), ("", None), (False, True)):
        sampler = Sampler(source, as_text, no_content, name_in_id)
        text = sampler.reply([TWO_STRINGS]).text
        if all(word in text for word in (NAME, *KEYS, *VALUES)):
            # Output such as {'zqa': ...} or \"zqa\" shows that the template expected the arguments in the
            # other form, as text or as an object.
            if f"{{'{KEYS[0]}'" not in text and f'\\"{KEYS[0]}' not in text:
                return sampler
            working.append(sampler)
    return working[0] if working else None

"""The rules that a user sets for tools: their order, and where a call's values may come from."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from toolwire.core.arguments import DeclaredKeys, item_schema, schema_types
from toolwire.core.conversation import FEEDBACK_OPENING, WRITTEN_BY, Json, Message, ToolCall, to_json
from toolwire.core.errors import UsageError

# The order that a user has given their tools. It keeps no state: the history says what has succeeded.


class ToolOrder:
    """Raises `UsageError` for rules that no run can meet.

    Attributes:
        names: Every tool that a rule names.
    """

    def __init__(
        self, required: Sequence[str], after: Mapping[str, Sequence[str]], final: Sequence[str]
    ) -> None:
        self.required, self.final = tuple(required), tuple(final)
        self._needs = {name: tuple(earlier) for name, earlier in after.items()}
        self.names = {*required, *final, *after, *(name for earlier in after.values() for name in earlier)}
        for name, earlier in after.items():
            if ending := sorted(set(earlier) & set(final)):
                raise UsageError(f"ToolRules: {name} has to come after {ending[0]}, which ends the run.")
        for name in final:
            self._needs[name] = self._ending_needs(name)
        try:
            TopologicalSorter(self._needs).prepare()
        except CycleError as error:
            circle = " after ".join(reversed(error.args[1]))
            raise UsageError(f"ToolRules cannot be met: they ask for {circle}.") from None

    def missing_for_call(self, name: str, succeeded: Collection[str], *, ends_run: bool = False) -> list[str]:
        """The tools that have to succeed before this one may be called."""
        needs = self._ending_needs(name) if ends_run else self._needs.get(name, ())
        return [need for need in needs if need not in succeeded]

    def missing_for_answer(self, succeeded: Collection[str]) -> list[str]:
        """The required tools that have not succeeded. An answer also has to wait for `final`."""
        return [name for name in self.required if name not in succeeded]

    def next_step(self, missing: Sequence[str], succeeded: Collection[str]) -> str:
        """The first tool on the way to `missing` that may be called now."""
        step = missing[0]
        while earlier := self.missing_for_call(step, succeeded):
            step = earlier[0]
        return step

    def _ending_needs(self, name: str) -> tuple[str, ...]:
        others = (required for required in self.required if required != name)
        return tuple(dict.fromkeys([*self._needs.get(name, ()), *others]))


# Whether a value in a call is known: supplied by the user or by a look-up tool, and not made up.

# Scripts that put no space between words (Korean none before a particle), so each character is a token.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# `\w` lacks accents and the vowel signs of Indian scripts.
_WORD = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])++"
_THOUSANDS = r"(?<![\d,])-?\d{1,3}(?:,\d{3})++(?:\.\d++)?+(?![\w,]?\d)"
# A token is what a value cannot be a piece of: "a.byron@mill.example", "P-1186", "-5", "/tmp/a", "12:30".
_TOKEN = re.compile(
    rf"{_THOUSANDS}"
    rf"|(?:(?<!\w)[-+.~]{{0,2}}+|)[/\\]*+{_WORD}(?:(?:[-+.@/\\%]++|:[/\\]++|(?<=\d):(?=\d)){_WORD})*+"
    r"|\S"
)
_NUMBER = re.compile(r"[-+]?\d{1,40}(?:\.\d{1,40})?")
_GROUPED_NUMBER = re.compile(_THOUSANDS)
_PHONE = re.compile(r"(?<![\w.-])\+?\(?\d(?:(?:\)? ?|-| \()\d){6,14}+(?![-.]?\w)", re.ASCII)
_NOT_A_DIGIT = re.compile(r"\D")
_OTHER_DIGIT = re.compile(r"(?![0-9])\d")
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})++|\\[nrt"'/\\]""")
_SPACE_ESCAPES = ("\\n", "\\r", "\\t")
_QUOTES = "\"'`“”‘’«»「」"
# "Mum", "Ada Lovelace" and "Dr. O'Neil" are names. "P-1186", "ada@mill.example" and "notes.txt" are not.
_PLAIN_WORDS = re.compile(r"(?:[^\d@/\\_:.]|\.(?!\w))+")
_MOST_REPORTED = 3


class _Text:
    """Texts in which values are looked for whole. Each look-up of a single token takes constant time."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._text = _normalised("\n\0\n".join(reading for text in texts for reading in _readings(text)))

    def holds(self, value: Any) -> bool:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return Decimal(str(value)) in self._numbers
        written = _normalised(value if isinstance(value, str) else to_json(value)).strip()
        if not any(char.isalnum() for char in written):  # "." is a folder, and also ends each sentence.
            return bool(written) and written in self._between_spaces
        tokens = _tokens_of(written)
        if tokens[0] in self._token_set and (len(tokens) == 1 or _joined(tokens) in self._token_run):
            return True
        # People and models space a phone number each in their own way.
        return bool(_PHONE.fullmatch(written)) and _NOT_A_DIGIT.sub("", written) in self._phone_numbers

    @cached_property
    def _tokens(self) -> list[str]:
        return _tokens_of(self._text)

    @cached_property
    def _token_set(self) -> set[str]:
        found = set(self._tokens)
        for number in list(filter(_GROUPED_NUMBER.fullmatch, found)):
            groups = number.split(",")
            found.add("".join(groups))
            if len(groups[0]) == 3:  # "101,102" may as well be a list.
                found.update(groups)
        return found

    @cached_property
    def _token_run(self) -> str:
        return _joined(self._tokens)

    @cached_property
    def _numbers(self) -> set[Decimal]:
        return set(map(Decimal, filter(_NUMBER.fullmatch, self._token_set)))

    @cached_property
    def _phone_numbers(self) -> set[str]:
        return {_NOT_A_DIGIT.sub("", number) for number in _PHONE.findall(self._text)}

    @cached_property
    def _between_spaces(self) -> set[str]:
        words = self._text.split()
        return {*words, *(word.rstrip(".,!?").strip(_QUOTES) for word in words if word[0] in _QUOTES)}


def _readings(text: str) -> Iterator[str]:
    """The text as it is, and without JSON's escapes: "C:\\new" is a path, and "zo\\u00eb" is "zoë"."""
    yield text
    if "\\" in text:
        yield _ESCAPE.sub(_unescaped, text)


def _unescaped(escape: re.Match[str]) -> str:
    if escape[0].startswith("\\u"):
        return bytes.fromhex(escape[0].replace("\\u", "")).decode("utf-16-be", "replace")
    return " " if escape[0] in _SPACE_ESCAPES else escape[0][1]


def _normalised(text: str) -> str:
    """Full-width forms, composed accents and the digits of other scripts, each in one way."""
    if text.isascii():
        return text
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), unicodedata.normalize("NFKC", text))


def _tokens_of(text: str) -> list[str]:
    """The text's tokens, case-folded unless they hold a "/": case matters in a path or a URL."""
    return [token if "/" in token else token.casefold() for token in _TOKEN.findall(text)]


def _joined(tokens: list[str]) -> str:
    return f" {' '.join(tokens)} "


@dataclass(frozen=True, slots=True)
class UnknownValue:
    """A value in a call that came neither from the user nor from a look-up tool, so it may be made up.

    Attributes:
        argument: The dotted path of its argument.
        look_ups: The tools that may supply it.
        is_users_word: The user has said it, but as a plain word that has to be looked up first.
    """

    argument: str
    value: Any
    look_ups: tuple[str, ...]
    is_users_word: bool


class Evidence:
    """The texts of a history from which a call may take its values.

    Args:
        tried: The tools that have run since the user last spoke, with or without success.
    """

    def __init__(self, history: Sequence[Message], tried: Collection[str]) -> None:
        self._tried = tried
        self._found: dict[str, list[tuple[ToolCall, str]]] = {}
        self._texts: dict[tuple[str, ...], tuple[_Text, _Text]] = {}
        said: list[str] = []
        calls: dict[str, ToolCall] = {}
        for message in history:
            if message.role == "assistant":
                calls = {call.id: call for call in message.tool_calls}
            elif message.role == "tool" and (call := calls.get(message.call_id)):
                if not (message.is_error or message.text.startswith(FEEDBACK_OPENING)):
                    # A person who approved the call may have changed its tool.
                    self._found.setdefault(message.name or call.name, []).append((call, _text_of(message)))
            elif message.role in ("user", "system", "developer") and WRITTEN_BY not in message.metadata:
                said.append(_text_of(message))
        self._users_text = _Text(said)

    def unknown_values(self, args: Json, rule: Mapping[str, tuple[str, ...]]) -> list[UnknownValue]:
        """The first few values of a call that break its rule."""
        unknown = []
        for argument, look_ups in rule.items():
            needs_look_up = bool(look_ups) and not any(name in self._tried for name in look_ups)
            for value in _values_at(args, argument):
                is_from_user = self._users_text.holds(value)
                is_word = isinstance(value, str) and _PLAIN_WORDS.fullmatch(value)
                if (is_from_user and not (is_word and needs_look_up)) or self._was_found(value, look_ups):
                    continue
                unknown.append(UnknownValue(argument, value, look_ups, is_from_user))
                if len(unknown) == _MOST_REPORTED:
                    return unknown
        return unknown

    def _was_found(self, value: Any, look_ups: tuple[str, ...]) -> bool:
        """Whether a look-up tool returned the value without having been given it.

        A search for "bo@example.com" that returns "no bo@example.com" does not show that the address exists.
        """
        found = [pair for name in look_ups for pair in self._found.get(name, ())]
        if look_ups not in self._texts:
            self._texts[look_ups] = (
                _Text(text for _, text in found),
                _Text(_arguments_text(call) for call, _ in found),
            )
        results, arguments = self._texts[look_ups]
        if not results.holds(value):
            return False
        return not arguments.holds(value) or any(
            _Text([text]).holds(value) and not _Text([_arguments_text(call)]).holds(value)
            for call, text in found
        )


def _text_of(message: Message) -> str:
    return "\n".join(getattr(part, "text", "") for part in message.parts)


def _arguments_text(call: ToolCall) -> str:
    return "\n".join(map(str, _values_at(call.args, "")))


def _values_at(value: Any, path: str) -> Iterator[Any]:
    """The single values at a dotted path, through lists and objects. One that is left out gives none."""
    if isinstance(value, list):
        for item in value:
            yield from _values_at(item, path)
    elif isinstance(value, dict) and not path:
        yield from _values_at(list(value.values()), "")
    elif isinstance(value, dict):
        key, _, rest = (path, "", "") if path in value else path.partition(".")
        yield from _values_at(value.get(key), rest)
    elif value is not None and not path:
        yield value


def has_argument(schema: Any, path: str, root: Any) -> bool:
    """Whether a tool's schema has the argument at a dotted path. An object that lists no keys has any."""
    if (items := item_schema(schema, root)) is not None:
        return has_argument(items, path, root)
    declared = DeclaredKeys(schema, root)
    key, _, rest = (path, "", "") if path in declared.names else path.partition(".")
    if key in declared.names:
        return not rest or has_argument(declared.names[key], rest, root)
    kinds = schema_types(schema, root)
    is_free_object = schema is not root and not declared.names and (not kinds or "object" in kinds)
    return declared.allows_others or is_free_object

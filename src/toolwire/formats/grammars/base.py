"""What every grammar does."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from toolwire.formats.cursor import Cursor, Resumable, Tape
from toolwire.formats.grammars.rules import Rules

Schema = Mapping[str, Any]


class PastCall(NamedTuple):
    """A call to be written. `number` is the value of the format's `{index}`."""

    name: str
    args: dict[str, Any]
    id: str = ""
    number: int = 1


class Surroundings(NamedTuple):
    """The markup around a call's arguments: the call's own head and tail, and its block's."""

    head: str = ""
    tail: str = ""
    open: str = ""
    close: str = ""
    one_call_a_block: bool = True


class Parsed(NamedTuple):
    """A call's arguments. `name` and `id` are set by a grammar that holds them too."""

    args: dict[str, Any]
    repairs: Sequence[str] = ()
    name: str = ""
    id: str = ""


# Parses arguments whose end has been found. It raises `Unreadable` or `LimitError`.
Parse = Callable[[], Parsed]


def dump(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


@dataclass(frozen=True)
class Grammar(ABC):
    """One way of spelling arguments."""

    # Whether the tool's name is inside the arguments' own syntax, and not in the call's head.
    holds_name: ClassVar[bool] = False
    # Whether calls may stand in a list: [a, b].
    can_be_listed: ClassVar[bool] = False
    # Whether such a list is one expression, so that one broken call spoils all of them.
    list_is_one_expression: ClassVar[bool] = False
    # Whether the text is JSON, whose own escapes can hide a marker without changing a value.
    is_json: ClassVar[bool] = False

    @property
    def markup(self) -> str:
        """The grammar's own markers, which have to be escaped in other people's text."""
        return ""

    def last_marker(self) -> str:
        """The markup that ends a raw value. Empty where values are quoted."""
        return ""

    @abstractmethod
    def starts(self, around: Surroundings, *, sure: bool = False) -> list[str]:
        """The markup with which the arguments can start. With `sure`, enough of it to rule out other text."""

    def peek_name(self, cursor: Cursor) -> Resumable[str]:
        """The tool's name, if the grammar holds it and it comes before the arguments."""
        yield from ()
        return ""

    @abstractmethod
    def read(self, tape: Tape, around: Surroundings, schema: Schema) -> Resumable[Parse | None]:
        """Pass the arguments and the call's tail. Returns None if their end was not found."""

    @abstractmethod
    def write(self, call: PastCall) -> str:
        """The text between the call's head and its tail."""

    @abstractmethod
    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        """A piece of Lark grammar that allows only arguments which fit `parameters`."""


@dataclass(frozen=True)
class NoArguments(Grammar):
    """For a call that is all head, such as <invoke name="now" />."""

    def starts(self, around: Surroundings, *, sure: bool = False) -> list[str]:
        return [""]

    def read(self, tape: Tape, around: Surroundings, schema: Schema) -> Resumable[Parse | None]:
        yield from ()
        return lambda: Parsed({})

    def write(self, call: PastCall) -> str:
        return ""

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        return ""

"""What a format is: templates that serve both to read a model's text and to write it.

In a template, `{name}`, `{id}`, `{index}`, `{key}` and `{type}` are short fields. White space is
written as it stands and is optional when read.
"""

from dataclasses import dataclass, field
from typing import Literal

Grammar = Literal["json", "tagged", "python", "gemma"]


@dataclass(frozen=True)
class Call:
    """One way to spell a call.

    Attributes:
        template: Holds `{json}`, an object with the name and the arguments, or `{name}` and `{arguments}`.
        grammar: How the arguments are spelt.
        argument: For the tagged grammar, one argument: `{key}`, `{value}` and perhaps `{type}`.
        string_types: What `{type}` says of a string and of any other value, if not the JSON type's name.
        escapes_keys: Whether a key is written with `&amp;` and `&quot;`.
        arguments_key: The key under which `{json}` is written with its arguments.
        id: The call's id, made from the template's fields.
        numbered_throughout: Whether `{index}` runs from 0 through the conversation, not from 1 in each reply.
        repair: What to record, if this spelling is a slip.
    """

    template: str
    grammar: Grammar = "json"
    argument: str = ""
    string_types: tuple[str, str] | None = None
    escapes_keys: bool = False
    arguments_key: str = "arguments"
    id: str = "{id}"
    numbered_throughout: bool = False
    repair: str = ""

    @property
    def enveloped(self) -> bool:
        return "{json}" in self.template

    @property
    def head(self) -> str:
        return self.template.partition("{json}" if self.enveloped else "{arguments}")[0]

    @property
    def tail(self) -> str:
        return self.template.partition("{json}" if self.enveloped else "{arguments}")[2]


@dataclass(frozen=True)
class Block:
    """The markup around one call or several.

    Attributes:
        open: Starts the block. If empty, the call itself does.
        calls: The spellings that it may hold. The first is the one that is written.
        close: Ends the block. If empty, the call itself does.
        holds: Whether a block is written for each call, for all of them, or for a bracketed list.
        separator: Written between calls, or between blocks that hold one each.
        bare: Whether ordinary text can look like this, so that what is not a call is content.
        leading: Whether it counts only at the start of the answer.
        repair: What to record, if this spelling is a slip.
    """

    open: str
    calls: tuple[Call, ...]
    close: str = ""
    holds: Literal["one", "all", "list"] = "one"
    separator: str = ""
    bare: bool = False
    leading: bool = False
    repair: str = ""


@dataclass(frozen=True)
class Thinking:
    """The markup around reasoning. It counts only at the start of a reply, unless `anywhere`."""

    open: str
    closers: tuple[str, ...]
    anywhere: bool = False


THINK = Thinking("<think>", ("</think>",))


@dataclass(frozen=True)
class Prompt:
    """How tools and results are shown to the model.

    Attributes:
        tools: The list of tools, around `{tools}`.
        listing: How the tools are spelt there.
        place: The turn that holds them.
        result: One result: `{content}`, and perhaps `{name}`, `{id}` and `{index}`.
        results: All the results of a turn, around `{results}`. `{question}` is the user's last message.
        separator: Written between results.
        quoting: How `{content}` is quoted, if at all.
        advice: Follows the example of a call.
    """

    tools: str = "# Tools\n\nThese functions are at your disposal:\n<tools>\n{tools}\n</tools>"
    listing: Literal["lines", "functions", "array", "indented", "tagged", "typescript", "gemma"] = "lines"
    place: Literal["system", "first user", "last user"] = "system"
    result: str = "<tool_response>\n{content}\n</tool_response>"
    results: str = "{results}"
    separator: str = "\n"
    quoting: Literal["json", "gemma"] | None = None
    advice: str = "If no function is needed, answer in plain text."


@dataclass(frozen=True)
class Format:
    """How a family of models writes calls and thinking as text.

    Get one from `format_for` or `register_format`. Only `name` is public.
    """

    name: str
    # The first block is the one that is written; all are read.
    blocks: tuple[Block, ...] = field(default=(), repr=False)
    thinking: tuple[Thinking, ...] = field(default=(THINK,), repr=False)
    prompt: Prompt = field(default=Prompt(), repr=False)
    # Markers that are neither content nor a call.
    silent: tuple[str, ...] = field(default=(), repr=False)
    # Those of them that the model writes between its thinking and its calls.
    before_calls: tuple[str, ...] = field(default=(), repr=False)
    # Whether white space at the ends of the content belongs to the markup.
    trims: bool = field(default=True, repr=False)
    call_ends_thinking: bool = field(default=False, repr=False)
    # Whether the reply is a run of messages whose headers say what each one is.
    channels: bool = field(default=False, repr=False)
    # One model's own special tokens and turn markers, which are defused along with the format's.
    reserved: tuple[str, ...] = field(default=(), repr=False)

    def __hash__(self) -> int:
        return hash(self.name)

"""What a format is: markup that serves both to read a model's text and to write it.

A block holds one or more calls, and a call is a head, its arguments and a tail:

    <tool_call>  <function=weather>  <parameter=city>Oslo</parameter>  </function>  </tool_call>
    opener       head                arguments, in some grammar        tail         closer

In markup, `{name}`, `{id}`, `{index}`, `{key}` and `{type}` are placeholders, called fields. White space
is written as it stands and is optional when read.

Words used throughout this package:

    marker  A piece of markup that the reader looks for, such as an opener or a head.
    bound   A tool is bound if the request offers it to the model.
    leaked  Text is leaked if it is the `content` of a server that normally parses calls itself. A call
            in such text is the exception, so more evidence is needed before text is read as one.
    bare    A block is bare if it has no distinctive markup, such as a JSON object by itself.
    silent  A marker is silent if it is dropped from the output, such as "<|eot_id|>".
"""

from dataclasses import dataclass, field
from typing import Literal

from toolwire.formats.grammars import Grammar, Surroundings


@dataclass(frozen=True)
class CallForm:
    """One way to spell a call: a head, the arguments in some grammar, and a tail.

    Attributes:
        head: The markup before the arguments. It holds `{name}`, unless the grammar reads the name.
        id: The call's id, made from the fields of the head.
        numbered_throughout: Whether `{index}` runs from 0 through the conversation, not from 1 in each reply.
        repair: The repair to report, if this form is a common mistake and not the format's proper one.
        foreign: Whether the form belongs to another model family. In leaked text, such a call counts only
            if no prose follows it.
    """

    head: str
    grammar: Grammar
    tail: str = ""
    id: str = "{id}"
    numbered_throughout: bool = False
    repair: str = ""
    foreign: bool = False


@dataclass(frozen=True)
class Block:
    """The markup around one call or several.

    Attributes:
        open: Starts the block. If empty, the call itself does.
        forms: The forms of call that the block may hold. The first is the one that is written.
        close: Ends the block. If empty, the call itself does.
        holds: Whether a block is written for each call, for all of them, or for a bracketed list.
        separator: Written between calls, or between blocks that hold one each.
        bare: Whether ordinary text can look like this block. Text that is no call then stays content.
        leading: Whether the block counts only at the start of the answer.
    """

    open: str
    forms: tuple[CallForm, ...]
    close: str = ""
    holds: Literal["one", "all", "list"] = "one"
    separator: str = ""
    bare: bool = False
    leading: bool = False

    @property
    def is_foreign(self) -> bool:
        return all(form.foreign for form in self.forms)

    @property
    def identity(self) -> str:
        """The markup that starts the block. Two blocks with the same one cannot be told apart."""
        return (self.open or self.forms[0].head).strip().replace("▁", "_")

    def around(self, form: CallForm) -> Surroundings:
        return Surroundings(form.head, form.tail, self.open, self.close, self.holds == "one")


@dataclass(frozen=True)
class ThinkingMarkup:
    """The markup around reasoning. It counts only at the start of a reply, unless `anywhere`."""

    open: str
    closers: tuple[str, ...]
    anywhere: bool = False


THINK = ThinkingMarkup("<think>", ("</think>",))


@dataclass(frozen=True)
class Prompt:
    """How tools and results are shown to the model.

    Attributes:
        tools: The list of tools, around `{tools}`.
        listing: How the tools are spelt there.
        place: The turn that holds the list of tools.
        result: One result: `{content}`, and perhaps `{name}`, `{id}` and `{index}`.
        results: All the results of a turn, around `{results}`. `{question}` is the user's last message.
        separator: Written between results.
        quoting: How `{content}` is quoted, if at all.
        advice: What to do if no tool is needed. It follows `calling`.
        calling: How to make a call. `{example}` is a made-up call in the format.
        template: A chat template, whose own wording is preferred to `tools`, `calling` and `advice`.
    """

    tools: str = "# Tools\n\nThese functions are at your disposal:\n<tools>\n{tools}\n</tools>"
    listing: Literal["lines", "functions", "array", "indented", "tagged", "typescript", "gemma"] = "lines"
    place: Literal["system", "first user"] = "system"
    result: str = "<tool_response>\n{content}\n</tool_response>"
    results: str = "{results}"
    separator: str = "\n"
    quoting: Literal["json", "gemma"] | None = None
    advice: str = "If no function is needed, answer in plain text."
    calling: str = "To call a function, reply in this form:\n{example}"
    template: str = ""


@dataclass(frozen=True)
class Format:
    """How a family of models writes calls and thinking as text.

    Get one from `format_for`, `format_from_template` or `register_format`. Only `name` is public.
    """

    name: str
    # The first block is the one that is written; all are read.
    blocks: tuple[Block, ...] = field(default=(), repr=False)
    thinking: tuple[ThinkingMarkup, ...] = field(default=(THINK,), repr=False)
    prompt: Prompt = field(default=Prompt(), repr=False)
    # Markers that are neither content nor a call.
    silent: tuple[str, ...] = field(default=(), repr=False)
    # The silent markers that the model writes before its answer or its calls.
    before_calls: tuple[str, ...] = field(default=(), repr=False)
    # Whether white space at the ends of the content belongs to the markup.
    trims: bool = field(default=True, repr=False)
    # Whether a call may follow thinking that was never closed.
    call_ends_thinking: bool = field(default=False, repr=False)
    # Whether the reply is a series of messages, each with a header that names its channel, as in Harmony.
    channels: bool = field(default=False, repr=False)
    # One model's special tokens and turn markers. Like the format's markers, they are escaped in untrusted
    # text.
    reserved: tuple[str, ...] = field(default=(), repr=False)
    # Whether the chat template ends the prompt with `thinking[0].open`, so the reply starts in thinking.
    prompt_opens_thinking: bool = field(default=False, repr=False)
    # Whether that thinking cannot be turned off, so that a reply cut off before its end is all thinking.
    always_thinks: bool = field(default=False, repr=False)
    # Whether the model's family is unknown, so that these are the markers of many families.
    is_guess: bool = field(default=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.name)

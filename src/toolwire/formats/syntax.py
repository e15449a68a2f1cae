"""A format compiled to markers: what to look for in a reply, and what each marker means."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

from toolwire.formats.description import Block, CallForm, Format, ThinkingMarkup
from toolwire.formats.grammars import JsonCall
from toolwire.formats.markers import FIELD, Marker, Markers, has_tag, lead


class FormSyntax:
    """The markers of one form of call in one block."""

    def __init__(self, form: CallForm, block: Block) -> None:
        self.form = form
        self.around = block.around(form)
        self.has_tail = bool(form.tail.strip())
        # Whether the call alone, without its block, is markup that ordinary text does not hold.
        # A head such as "<{name}>" has no word of its own, and could be any HTML.
        has_word = any(char.isalnum() for char in FIELD.sub("", form.head))
        self.is_distinct = (has_word and has_tag(form.head)) or has_tag(form.grammar.last_marker())
        self.starts = [start for start in form.grammar.starts(self.around, sure=block.bare) if start] or [""]
        # A head that ends in a field, as "{name}" does, is known only by what follows it.
        is_complete = not form.grammar.holds_name and not form.head.rstrip().endswith("}")
        shares_head = any(
            other.head.strip() == form.head.strip() for other in block.forms[: block.forms.index(form)]
        )
        self.head_is_enough = is_complete and not shares_head

    @cached_property
    def with_arguments(self) -> Markers:
        """The head with the start of its arguments, which a mere mention of the head lacks."""
        ends = [self.form.tail] if self.has_tail else []
        return Markers(*(Marker("", then=f"{self.form.head} {start}") for start in (*self.starts, *ends)))


class BlockSyntax:
    """The markers of one block."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.forms = [FormSyntax(form, block) for form in block.forms]
        self.may_list = any(form.grammar.can_be_listed for form in block.forms)
        self.is_one_expression = block.forms[0].grammar.list_is_one_expression

    def openers(self, *, sure: bool = False) -> list[Marker]:
        """What starts the block. With `sure`, or for a bare block, the start of a call has to follow."""
        block = self.block
        if block.open.strip() and not (sure or block.bare):
            return [Marker(block.open)]
        starts = []
        for syntax in self.forms:
            head, grammar = syntax.form.head, syntax.form.grammar
            form_openers = (
                [lead(head)] if has_tag(lead(head)) else [f"{head} {start}" for start in syntax.starts]
            )
            # "name(" alone is too common to start a block that has no opener.
            starts += form_openers if block.open.strip() or not grammar.list_is_one_expression else []
            starts += [f"[ {start}" for start in form_openers] if grammar.can_be_listed else []
        return [Marker(block.open, then=start) for start in starts]

    def call_starts(self) -> list[str]:
        """How a call starts, in enough detail to be known where the block's opener is missing or misspelt."""
        block, found = self.block, []
        for syntax in self.forms:
            form, grammar = syntax.form, syntax.form.grammar
            if isinstance(grammar, JsonCall) and not form.head:
                form_openers = [grammar.up_to_arguments, '{ "name" : "{name}" }', '{ "arguments" :']
            elif syntax.head_is_enough:
                form_openers = [form.head]
            else:
                form_openers = [f"{form.head} {start}" for start in syntax.starts]
            if form.repair:
                continue
            # Where no closer can confirm a call, only the form that the model is known to write counts.
            is_written = form is block.forms[0] and block.holds != "list"
            found += form_openers if block.close or is_written or not grammar.can_be_listed else []
            found += [f"[ {start}" for start in form_openers] if grammar.can_be_listed else []
        return found

    @cached_property
    def by_head(self) -> dict[Marker, FormSyntax]:
        # One head may be the start of another, so the longest and the most specific are tried first.
        forms = sorted(self.forms, key=lambda syntax: (-len(syntax.form.head.strip()), syntax.head_is_enough))
        return {
            Marker(syntax.form.head, then=start): syntax
            for syntax in forms
            for start in ([""] if syntax.head_is_enough else syntax.starts)
        }

    @cached_property
    def heads(self) -> Markers:
        return Markers(*self.by_head)

    @cached_property
    def opener(self) -> Markers:
        return Markers(Marker(self.block.open)) if self.block.open.strip() else Markers()

    @cached_property
    def closer(self) -> Markers:
        return Markers(Marker(self.block.close)) if self.block.close.strip() else Markers()

    @cached_property
    def landmarks(self) -> dict[Marker, str]:
        """Where reading can go on after text that makes no sense."""
        marks = {Marker(self.block.close): "close"} if self.block.close.strip() else {}
        if self.block.holds == "all":
            marks |= {head: "head" for head, syntax in self.by_head.items() if lead(syntax.form.head)}
        return marks | dict.fromkeys(self.openers(), "open")

    @cached_property
    def any_landmark(self) -> Markers:
        return Markers(*self.landmarks)


class Opener(Enum):
    """The state in which a block's opener was found."""

    INTACT = auto()
    # <toolcall>{"name": ...
    MISSPELT = auto()
    # {"name": ...}</tool_call>
    MISSING = auto()
    # The same, noticed only after the tool's name has passed: weather<arg_key>...
    MISSING_BEFORE_NAME = auto()


@dataclass(frozen=True)
class BlockStart:
    syntax: BlockSyntax
    opener: Opener = Opener.INTACT


class Sign(Enum):
    """What a marker in the content is, if it starts neither a block nor thinking."""

    SILENT = auto()
    # Silent even before the first markup of a reply: it opens the answer.
    START_OF_ANSWER = auto()
    LATE_THINKING = auto()
    END_OF_THINKING = auto()
    # The end of a raw value and of its call, where no call is open.
    END_OF_CALL = auto()
    # The closer of a call or a block, where none is open.
    CLOSER = auto()
    # A JSON value that is no call.
    DATA = auto()
    # The header of a Harmony message.
    HEADER = auto()


Meaning = BlockStart | ThinkingMarkup | Sign

_HEADERS = ("<|start|>", "<|channel|>")
_SURE_HEADERS = (
    "<|start|>assistant <|channel|>",
    "<|start|>assistant to=",
    "<|channel|>{name} <|message|>",
    "<|channel|>{name} to=",
)
# What is left of a header whose special tokens a server has dropped.
_DAMAGED_HEADERS = tuple(f"=functions.{{name}} {following}" for following in ("<", "json", "{"))


class ReplySyntax:
    """The markers of one format. Where calls are expected, they include those of damaged calls."""

    def __init__(self, format: Format, has_tools: bool, leaked: bool) -> None:
        self.format = format
        recovers = has_tools or not leaked
        own_blocks = [block for block in format.blocks if not block.is_foreign]
        readable = format.blocks if has_tools else own_blocks
        self.blocks = [] if format.channels else [BlockSyntax(block) for block in readable]
        leading: dict[Marker, Meaning] = {Marker(t.open): t for t in format.thinking if not t.anywhere}
        anywhere: dict[Marker, Meaning] = {Marker(t.open): t for t in format.thinking if t.anywhere}
        # A silent marker may start with a block's opener, as ">>>all" does with ">>>", or be that opener.
        openers = tuple(block.open.strip() for block in own_blocks if block.open.strip())
        silent = {
            text: Sign.START_OF_ANSWER if text in format.before_calls else Sign.SILENT
            for text in format.silent
        }
        early = [text for text in silent if text.startswith(openers) and text not in openers]
        anywhere |= {Marker(text): silent[text] for text in early}
        for syntax in self.blocks:
            starts = dict.fromkeys(syntax.openers(), BlockStart(syntax))
            (leading if syntax.block.leading else anywhere).update(starts)
        anywhere |= {Marker(text): sign for text, sign in silent.items() if text not in early}
        anywhere |= self._signs()
        if format.channels or format.is_guess:
            headers = (*(_HEADERS if format.channels else _SURE_HEADERS), *(_DAMAGED_HEADERS * recovers))
            anywhere |= {Marker("", then=header): Sign.HEADER for header in headers}
        if recovers:
            anywhere |= self._damaged(has_tools)
        self.meanings = leading | anywhere
        self.at_start = Markers(*self.meanings)
        self.in_content = Markers(*anywhere)
        # The block in which a reply that starts with a tool's name may be a call.
        self.name_first = next(
            (
                syntax
                for syntax in self.blocks[:1]
                if syntax.block.open and any(form.head.startswith("{name}") for form in syntax.block.forms)
            ),
            None,
        )

    def _signs(self) -> dict[Marker, Meaning]:
        format, signs = self.format, dict[Marker, Meaning]()
        if self.blocks:
            signs |= {Marker(t.closers[0]): Sign.END_OF_THINKING for t in format.thinking}
            signs |= {Marker(t.open): Sign.LATE_THINKING for t in format.thinking if not t.anywhere}
        if any(block.bare and not (block.open or block.leading) for block in format.blocks):
            signs[Marker("", then='{ "')] = Sign.DATA
        ends = {
            form.grammar.last_marker() + (form.tail.strip() or block.close)
            for block in format.blocks
            for form in block.forms
            if form.grammar.last_marker() and not block.is_foreign
        }
        return signs | {Marker(end): Sign.END_OF_CALL for end in sorted(ends)}

    def _damaged(self, has_tools: bool) -> dict[Marker, Meaning]:
        """The ways in which a call shows when its block's opener does not."""
        found: dict[tuple[str, str], Meaning] = {}
        marked = [syntax for syntax in self.blocks if not (syntax.block.bare or syntax.block.is_foreign)]
        for syntax in (syntax for syntax in marked if syntax.block.open.strip()):
            is_written = syntax is self.blocks[0]
            for start in syntax.call_starts():
                if has_tools and (is_written or (has_tag(lead(start)) and not self.format.is_guess)):
                    found.setdefault(("<{tag}", start), BlockStart(syntax, Opener.MISSPELT))
                    found.setdefault(("[{tag}", start), BlockStart(syntax, Opener.MISSPELT))
                after_name = start.removeprefix("{name}").strip()
                if has_tag(lead(start)) or (is_written and lead(start)):
                    found.setdefault(("", start), BlockStart(syntax, Opener.MISSING))
                elif (
                    start.startswith("{name}")
                    and has_tag(after_name)
                    and after_name != syntax.block.close.strip()
                ):
                    found.setdefault(("", after_name), BlockStart(syntax, Opener.MISSING_BEFORE_NAME))
        for block in (syntax.block for syntax in marked):
            closers = (block.close, *(form.tail for form in block.forms))
            found |= {(closer.strip(), ""): Sign.CLOSER for closer in closers if has_tag(lead(closer))}
        # Any tag could be a misspelt opener, so those are tried last.
        ordered = sorted(found, key=lambda marker: "{tag}" in marker[0])
        return {Marker(text, then=then): found[text, then] for text, then in ordered}

    @cached_property
    def in_thinking(self) -> dict[ThinkingMarkup, tuple[Markers, dict[Marker, BlockStart]]]:
        """What ends each kind of thinking, and which of those markers start a block of calls."""
        enders = self.blocks[:1] if self.format.call_ends_thinking else []
        calls = {opener: BlockStart(syntax) for syntax in enders for opener in syntax.openers(sure=True)}
        return {t: (Markers(*map(Marker, t.closers), *calls), calls) for t in self.format.thinking}

    @cached_property
    def thinking_closers(self) -> Markers:
        return Markers(*(Marker(closer) for t in self.format.thinking for closer in t.closers))


compiled = lru_cache(maxsize=256)(ReplySyntax)

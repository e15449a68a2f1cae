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
        # Whether the call's markup identifies it even without its block's opener, as "<function=f>" does. A
        # head such as "<{name}>" has no fixed word, and could be any HTML.
        self.is_distinct = (has_word and has_tag(form.head)) or has_tag(form.grammar.last_marker())
        self.starts = [start for start in form.grammar.starts(self.around, sure=block.bare) if start] or [""]
        # A head that ends in a field, as "{name}" does, or that an earlier form shares, identifies this form
        # only together with the start of the arguments.
        is_complete = not form.grammar.holds_name and not form.head.rstrip().endswith("}")
        shares_head = any(
            other.head.strip() == form.head.strip() for other in block.forms[: block.forms.index(form)]
        )
        self.head_is_enough = is_complete and not shares_head

    @cached_property
    def with_arguments(self) -> Markers:
        """Matches the head if arguments or the tail follow it, and so not where prose only mentions it."""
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
        """The markers that start the block.

        With `sure`, or for a bare block, a marker matches only if the start of a call follows the opener.
        """
        block = self.block
        if block.open.strip() and not (sure or block.bare):
            return [Marker(block.open)]
        starts = []
        for syntax in self.forms:
            head, grammar = syntax.form.head, syntax.form.grammar
            if has_tag(lead(head)):
                form_openers = [lead(head)]
            else:
                form_openers = [f"{head} {start}" for start in syntax.starts]
            # "name(" alone is too common to start a block that has no opener.
            if block.open.strip() or not grammar.list_is_one_expression:
                starts += form_openers
            if grammar.can_be_listed:
                starts += [f"[ {start}" for start in form_openers]
        return [Marker(block.open, then=start) for start in starts]

    def call_starts(self) -> list[str]:
        """The ways a call can start, in enough detail to recognise it without an intact opener."""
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
            # Without a closer to confirm it, a lone JSON or Python call could be ordinary data. It then
            # counts only in the primary form, which is the one that the model is known to write.
            is_primary = form is block.forms[0] and block.holds != "list"
            if block.close or is_primary or not grammar.can_be_listed:
                found += form_openers
            if grammar.can_be_listed:
                found += [f"[ {start}" for start in form_openers]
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
    def recovery_points(self) -> dict[Marker, str]:
        """The markers at which reading resumes after malformed text, each as "close", "head" or "open"."""
        marks = {Marker(self.block.close): "close"} if self.block.close.strip() else {}
        if self.block.holds == "all":
            marks |= {head: "head" for head, syntax in self.by_head.items() if lead(syntax.form.head)}
        return marks | dict.fromkeys(self.openers(), "open")

    @cached_property
    def any_recovery_point(self) -> Markers:
        return Markers(*self.recovery_points)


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


class MarkerKind(Enum):
    """What a marker in the content is, if it starts neither a block nor thinking."""

    SILENT = auto()
    # A silent marker that opens the answer. In leaked text, other silent markers are dropped only after real
    # markup has been seen, but this one is dropped at the very start too.
    START_OF_ANSWER = auto()
    # An opener of thinking after the answer has begun. It stays text.
    LATE_THINKING = auto()
    # A closer of thinking, where no thinking is open.
    END_OF_THINKING = auto()
    # The end of a raw value and of its call, where no call is open.
    END_OF_CALL = auto()
    # The closer of a call or a block, where none is open.
    CLOSER = auto()
    # The start of a JSON object that is no call. Calls nested in it are not read.
    DATA = auto()
    # The header of a Harmony message.
    HEADER = auto()


Meaning = BlockStart | ThinkingMarkup | MarkerKind

_HEADERS = ("<|start|>", "<|channel|>")
_UNMISTAKABLE_HEADERS = (
    "<|start|>assistant <|channel|>",
    "<|start|>assistant to=",
    "<|channel|>{name} <|message|>",
    "<|channel|>{name} to=",
)
# What is left of a header whose special tokens a server has dropped.
_DAMAGED_HEADERS = tuple(f"=functions.{{name}} {following}" for following in ("<", "json", "{"))


class ReplySyntax:
    """All the markers of one format, with what each one means.

    Where calls are expected, the markers of damaged calls are included. `at_start` holds the markers that
    count before the answer has begun, and `in_content` those that count later.
    """

    def __init__(self, format: Format, has_tools: bool, leaked: bool) -> None:
        self.format = format
        expects_calls = has_tools or not leaked
        native_blocks = [block for block in format.blocks if not block.is_foreign]
        readable = format.blocks if has_tools else native_blocks
        self.blocks = [] if format.channels else [BlockSyntax(block) for block in readable]
        leading: dict[Marker, Meaning] = {
            Marker(span.open): span for span in format.thinking if not span.anywhere
        }
        anywhere: dict[Marker, Meaning] = {
            Marker(span.open): span for span in format.thinking if span.anywhere
        }
        # The first marker that matches wins. So a silent marker that extends an opener, as ">>>all" extends
        # ">>>", goes before the openers, and one that equals an opener goes after them.
        openers = tuple(block.open.strip() for block in native_blocks if block.open.strip())
        silent = {
            text: MarkerKind.START_OF_ANSWER if text in format.before_calls else MarkerKind.SILENT
            for text in format.silent
        }
        early = [text for text in silent if text.startswith(openers) and text not in openers]
        anywhere |= {Marker(text): silent[text] for text in early}
        for syntax in self.blocks:
            starts = dict.fromkeys(syntax.openers(), BlockStart(syntax))
            (leading if syntax.block.leading else anywhere).update(starts)
        anywhere |= {Marker(text): sign for text, sign in silent.items() if text not in early}
        anywhere |= self._other_markers()
        if format.channels or format.is_guess:
            headers = list(_HEADERS if format.channels else _UNMISTAKABLE_HEADERS)
            if expects_calls:
                headers += _DAMAGED_HEADERS
            anywhere |= {Marker("", then=header): MarkerKind.HEADER for header in headers}
        if expects_calls:
            anywhere |= self._markers_of_damaged_calls(has_tools)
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

    def _other_markers(self) -> dict[Marker, Meaning]:
        """The markers that start no block but affect the calls around them. See `MarkerKind`."""
        format = self.format
        meanings: dict[Marker, Meaning] = {}
        if self.blocks:
            meanings |= {Marker(span.closers[0]): MarkerKind.END_OF_THINKING for span in format.thinking}
            meanings |= {
                Marker(span.open): MarkerKind.LATE_THINKING for span in format.thinking if not span.anywhere
            }
        if any(block.bare and not (block.open or block.leading) for block in format.blocks):
            meanings[Marker("", then='{ "')] = MarkerKind.DATA
        ends = {
            form.grammar.last_marker() + (form.tail.strip() or block.close)
            for block in format.blocks
            for form in block.forms
            if form.grammar.last_marker() and not block.is_foreign
        }
        return meanings | {Marker(end): MarkerKind.END_OF_CALL for end in sorted(ends)}

    def _markers_of_damaged_calls(self, has_tools: bool) -> dict[Marker, Meaning]:
        """The markers that reveal a call whose opener is missing or misspelt. See `Opener` for examples."""
        # Each key is a marker's text, and the text that has to follow it.
        found: dict[tuple[str, str], Meaning] = {}
        marked = [syntax for syntax in self.blocks if not (syntax.block.bare or syntax.block.is_foreign)]
        for syntax in (syntax for syntax in marked if syntax.block.open.strip()):
            # The primary block is the one that the model is known to write, so it needs less evidence.
            is_primary = syntax is self.blocks[0]
            for start in syntax.call_starts():
                if has_tools and (is_primary or (has_tag(lead(start)) and not self.format.is_guess)):
                    found.setdefault(("<{tag}", start), BlockStart(syntax, Opener.MISSPELT))
                    found.setdefault(("[{tag}", start), BlockStart(syntax, Opener.MISSPELT))
                after_name = start.removeprefix("{name}").strip()
                if has_tag(lead(start)) or (is_primary and lead(start)):
                    found.setdefault(("", start), BlockStart(syntax, Opener.MISSING))
                elif (
                    start.startswith("{name}")
                    and has_tag(after_name)
                    and after_name != syntax.block.close.strip()
                ):
                    found.setdefault(("", after_name), BlockStart(syntax, Opener.MISSING_BEFORE_NAME))
        for block in (syntax.block for syntax in marked):
            closers = (block.close, *(form.tail for form in block.forms))
            found |= {(closer.strip(), ""): MarkerKind.CLOSER for closer in closers if has_tag(lead(closer))}
        # Any tag could be a misspelt opener, so those are tried last.
        ordered = sorted(found, key=lambda marker: "{tag}" in marker[0])
        return {Marker(text, then=then): found[text, then] for text, then in ordered}

    @cached_property
    def in_thinking(self) -> dict[ThinkingMarkup, tuple[Markers, dict[Marker, BlockStart]]]:
        """What ends each kind of thinking, and which of those markers start a block of calls."""
        ending_blocks = self.blocks[:1] if self.format.call_ends_thinking else []
        calls = {
            opener: BlockStart(syntax) for syntax in ending_blocks for opener in syntax.openers(sure=True)
        }
        return {span: (Markers(*map(Marker, span.closers), *calls), calls) for span in self.format.thinking}

    @cached_property
    def thinking_closers(self) -> Markers:
        return Markers(*(Marker(closer) for span in self.format.thinking for closer in span.closers))


compiled = lru_cache(maxsize=256)(ReplySyntax)

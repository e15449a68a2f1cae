"""Reading a whole reply: thinking, content, and the blocks of calls within it."""

import re
from functools import cache

from toolwire.core.arguments import DeclaredKeys
from toolwire.core.events import ReasoningDelta, TextDelta
from toolwire.core.limits import Limits
from toolwire.formats.blocks import MALFORMED, BlockReader, ScannedCall, Schemas
from toolwire.formats.cursor import SPACE, Cursor, Resumable, Tape
from toolwire.formats.description import THINK, Format, ThinkingMarkup
from toolwire.formats.grammars.literals import JSON_LEXICON
from toolwire.formats.markers import Hit, Marker, Markers, is_misspelt
from toolwire.formats.prose import CLOSING_QUOTES, Echoes, Prose
from toolwire.formats.syntax import BlockStart, MarkerKind, Meaning, Opener, compiled

_AMBIGUOUS = "an argument holds the tags that end a call, so its end is unclear"
_BACKTICKS = re.compile("`*")
_WHITE_SPACE = " \t\r\n"
_SILENT = (MarkerKind.SILENT, MarkerKind.START_OF_ANSWER)
# A name with markup or a bracket right behind it: weather( and "weather", but not "the weather is".
_NAME_IN_MARKUP = re.compile(r"""(?<![\w-])([\w.-]++)(?=["'(<>{\[]|:\d|\s+[<{])""")
_LONGEST_QUOTATION = 8192
_LONGEST_FENCE = 1024
_CHARS_BEFORE_MENTION = 16
# What follows "<think>" in a sentence about that tag: "<think> is the tag", or "<think>, which".
_SENTENCE_GOES_ON = re.compile(r""" [a-z]|[,.;:?!)"'’”]""")
# What precedes a "</think>" that is only mentioned: "split at </think>", "(</think>", "a.*</think>".
_BEFORE_MENTION = re.compile(r"[^\s.!?。！？][ \t]+\Z|[(\[|=/,]\Z|\.[*+]\??\)?\Z")
_STARTS_AS_JSON = re.compile(r'\s*(?:\[\s*)?[{\[]\s*"')
_QUOTATION_MARK = re.compile(r'(?<!\\)"')
# For each opening quotation mark, a pattern for the rest of the quotation. A quoted call has quotation marks
# of its own, as in: He wrote "<tool_call>{"name": "f"}</tool_call>". So the pattern for " skips the strings
# that start after a space, a bracket or a separator.
_QUOTATION_ENDS = {
    **{opening: re.compile(f"[^{opening}{end}]*+{end}") for opening, end in CLOSING_QUOTES.items()},
    '"': re.compile(
        r"""(?:[^"\\]++|\\.|(?<=[\s{\[(:,=|])"(?:[^"\\]++|\\.)*+")*+(?:(?<![ {\[(:,=|])"|"(?!\S))""",
        re.DOTALL,
    ),
    "'": re.compile(r".*?[>}\].!?\n]'(?!\w)", re.DOTALL),
    "‘": re.compile(r".*?’(?!\w)", re.DOTALL),
}


def _mentions_closer(before: str, after: str, *, starts_as_json: bool) -> bool:
    """Whether a lone "</think>" between these texts is part of the answer, and ends no thinking."""
    # Thinking may leave code or a quotation unclosed, so only a mark on both sides quotes the tag.
    if before.endswith("\n"):
        return bool(before.count("```") % 2) and after.startswith("\n```")
    if before.endswith(("`", '"', "'")) and after.startswith(before[-1]):
        return True
    is_in_string = len(_QUOTATION_MARK.findall(before.rpartition("\n")[2])) % 2
    if is_in_string and (starts_as_json or after.startswith('"')):
        return True
    return bool(_BEFORE_MENTION.search(before[-_CHARS_BEFORE_MENTION:]))


@cache
def _span_ends() -> Markers:
    return Markers(*(Marker(text, exact=True) for text in ("`", "\n\n", "\n\r\n")))


class ReplyReader:
    """Reads one reply from a cursor, which collects the events.

    Attributes:
        may_start_in_thinking: Whether the server's chat template may have ended the prompt with "<think>".
        echoes: Tells whether a call was copied from the history.
    """

    def __init__(
        self, cursor: Cursor, format: Format, schemas: Schemas, limits: Limits, leaked: bool
    ) -> None:
        self.calls: list[ScannedCall] = []
        self.may_start_in_thinking = format.prompt_opens_thinking
        self.echoes = Echoes()
        self._cursor = cursor
        self._format = format
        self._schemas = schemas
        self._limits = limits
        self._leaked = leaked or not format.blocks
        self._syntax = compiled(format, bool(schemas), self._leaked)
        self._content = Prose(TextDelta, _WHITE_SPACE if format.trims and format.blocks else "")
        self._reasoning = Prose(ReasoningDelta, "" if format.channels else "\r\n")
        self._saw_markup = False
        # The index of the first call that a later, unopened "</think>" would withdraw, by showing that the
        # call was part of the thinking. None once no such tag can withdraw a call.
        self._first_retractable: int | None = 0
        # The calls before this index have been through `_invalidate_calls` already.
        self._first_not_invalidated = 0
        # How far each run of backticks is known to have no closer, so that no text is searched twice.
        self._unclosed_until: dict[str, int] = {}
        # How far the text has been tried as a call without an opener, for the same reason.
        self._tried_until = 0
        self._block_tape: Tape | None = None
        # Gives each block a number, for `latest_block`.
        self._blocks_seen = 0
        # Where the thinking that the prompt opened ends. A closing tag before that is only mentioned.
        self._thinking_ends_at = 0
        self._text_ends_in_markup: bool | None = None
        # Set after a quoted opener, so that the rest of that call is not read as a call with no opener.
        self._follows_quoted_opener = False
        if format.trims and not self._leaked:
            self._content.follow_markup()

    def read(self, prompt_tail: str) -> Resumable[None]:
        yield from self._continue_prompt(prompt_tail)
        yield from self._read_start()
        yield from self._read_content()
        self._finish()

    def latest_block(self) -> tuple[int, str]:
        tape = self._block_tape
        if not (tape and tape.holds_call):
            return 0, ""
        unread = self._cursor.held_back() if self._cursor.sink == tape.write else ""
        return self._blocks_seen, (tape.text() + unread).lstrip()

    def _begin_block(self, tape: Tape, *, is_sure: bool) -> None:
        tape.holds_call = is_sure
        self._block_tape = tape
        self._blocks_seen += 1

    def _continue_prompt(self, prompt_tail: str) -> Resumable[None]:
        """If the prompt ends inside thinking or with a block's opener, start reading in that state."""
        tail, format = prompt_tail.rstrip(), self._format
        opened = next((span for span in format.thinking if tail.endswith(span.open)), None)
        if opened or (self.may_start_in_thinking and not tail):
            tape, hit = yield from self._peek_past_space(self._syntax.at_start)
            meaning = self._syntax.meanings[hit.marker] if hit else None
            if hit and opened and meaning is opened:
                self._cursor.drop(hit.size)  # Some models open again what the prompt has opened.
            else:
                # A reply that starts with markup of its own is not inside thinking.
                starts_with_markup = isinstance(meaning, ThinkingMarkup | BlockStart) or meaning in _SILENT
                if not (opened or starts_with_markup) and (yield from self._thinking_ends_later(tape)):
                    opened = format.thinking[0]
                tape.rewind(0)
            if opened:
                yield from self._read_thinking(opened)
        elif format.blocks and (opener := format.blocks[0].open.strip()) and tail.endswith(opener):
            self._cursor.unread(opener)  # Functionary's prompt ends in the ">>>" of the first call.
            self._saw_markup = True

    def _thinking_ends_later(self, tape: Tape) -> Resumable[bool]:
        """Read ahead for a "</think>", which shows that the text did start inside thinking.

        The model's template opens the thinking, but a server may have removed it or switched it off.
        """
        cursor, opener = self._cursor, self._format.thinking[0].open
        while self.may_start_in_thinking and (
            hit := (yield from cursor.until(self._syntax.thinking_closers))
        ):
            before = tape.text(max(tape.mark() - _LONGEST_FENCE, 0))
            self._thinking_ends_at = cursor.offset
            cursor.advance(hit.size)
            starts_as_json = bool(_STARTS_AS_JSON.match(tape.text(0, min(tape.mark(), _LONGEST_FENCE))))
            after = yield from cursor.wait_for(len("\n```"))
            if not _mentions_closer(before, after, starts_as_json=starts_as_json):
                return opener not in tape.text()  # "Use <think> and </think>" is an answer.
        self._thinking_ends_at = cursor.offset
        return self.may_start_in_thinking and cursor.cut and (self._format.always_thinks or not self._leaked)

    def _read_start(self) -> Resumable[None]:
        """Read the markers that count only before the answer has begun, such as "<think>"."""
        while not (self._content.started or self.calls):
            tape, hit = yield from self._peek_past_space(self._syntax.at_start)
            meaning = self._syntax.meanings[hit.marker] if hit else None
            if hit and isinstance(meaning, ThinkingMarkup) and (yield from self._mentions_opener(hit)):
                self._cursor.advance(hit.size)
                self._emit(self._content, tape.text())
                return
            if hit and meaning is MarkerKind.START_OF_ANSWER:
                self._saw_markup = True
                self._content.follow_markup()
            if hit and (isinstance(meaning, ThinkingMarkup) or (meaning in _SILENT and self._saw_markup)):
                yield from self._read_marker(hit)
                continue
            if hit and isinstance(meaning, BlockStart):
                yield from self._read_block(meaning, hit.size, self._content, tape)
            elif (syntax := self._syntax.name_first) and (yield from self._cursor.is_at_any(self._schemas)):
                yield from self._read_block(BlockStart(syntax, Opener.MISSING), 0, self._content, tape)
            else:
                self._emit(self._content, tape.text())
            return

    def _mentions_opener(self, hit: Hit) -> Resumable[bool]:
        """Whether an endpoint's text starts with a sentence about "<think>", and not with thinking."""
        if not self._leaked:
            return False
        ahead = yield from self._cursor.wait_for(hit.size + 1)
        if ahead.endswith(" "):
            ahead = yield from self._cursor.wait_for(hit.size + 2)
        return ahead[: hit.size] == THINK.open and bool(_SENTENCE_GOES_ON.match(ahead, hit.size))

    def _read_content(self) -> Resumable[bool]:
        """Read to the end of the text, or to a Harmony header. Returns whether it stopped at a header."""
        while True:
            self._cursor.send_to(self._content.write)
            if not (hit := (yield from self._cursor.until(self._syntax.in_content))):
                return False
            if not (yield from self._pass_if_quoted(self._content, hit)):
                if self._syntax.meanings[hit.marker] is MarkerKind.HEADER:
                    return True
                yield from self._read_marker(hit)

    def _finish(self) -> None:
        self._cursor.flush()
        if self._leaked and not self.calls:
            self._cursor.events += self._content.release()

    def _peek_past_space(self, markers: Markers) -> Resumable[tuple[Tape, Hit | None]]:
        tape = Tape(self._cursor, self._limits)
        yield from self._cursor.skip(SPACE)
        return tape, (yield from self._cursor.peek(markers))

    def _read_marker(self, hit: Hit) -> Resumable[None]:
        cursor, meaning = self._cursor, self._syntax.meanings[hit.marker]
        if isinstance(meaning, BlockStart):
            yield from self._read_block(meaning, hit.size, self._content)
        elif isinstance(meaning, ThinkingMarkup):
            cursor.drop(hit.size)
            yield from self._read_thinking(meaning)
        elif meaning in _SILENT and (self._saw_markup or not self._leaked):
            cursor.drop(hit.size)
        elif meaning is MarkerKind.DATA:
            # A call inside some other JSON value is part of that value.
            tape = Tape(cursor, self._limits)
            cursor.send_to(self._content.write)
            yield from JSON_LEXICON.pass_value(tape)
        elif meaning in (MarkerKind.END_OF_CALL, MarkerKind.CLOSER):
            if meaning is MarkerKind.END_OF_CALL:
                self._invalidate_calls()
            self._read_unmatched_closer(hit.size, ends_value=meaning is MarkerKind.END_OF_CALL)
        elif meaning is MarkerKind.END_OF_THINKING:
            yield from self._read_unmatched_end_of_thinking(hit.size)
        else:
            if meaning is MarkerKind.LATE_THINKING:
                self._first_retractable = len(self.calls)
            cursor.advance(hit.size)

    def _invalidate_calls(self) -> None:
        """Invalidate the calls so far. An unmatched end of a call shows that one was ended too early.

        In "<arg_value>a</arg_value></tool_call>b</arg_value></tool_call>" the value may run up to "b".
        """
        first = self._first_not_invalidated
        self.calls[first:] = [call.invalidated(_AMBIGUOUS) for call in self.calls[first:]]
        self._first_not_invalidated = len(self.calls)

    def _read_unmatched_closer(self, size: int, *, ends_value: bool) -> None:
        """Read a closer where no block is open.

        If the text before it names a bound tool or one of its arguments, that text is a call whose start is
        damaged, and it is reported as an invalid call. Otherwise the closer is plain text.
        """
        cursor, before = self._cursor, self._content.take_recent()
        raw = before + cursor.ahead(size)
        openers = [block.open.strip() for block in self._format.blocks if block.open.strip()]
        name = self._bound_name_in(raw, openers)
        has_argument = ends_value and not self.calls and self._names_an_argument(before)
        is_mentioned = before.endswith((" ", "(", '"', "'", "`")) and not before.rstrip().endswith(("}", ">"))
        was_opened = any(opener in before for opener in openers)
        if self.calls and not before.strip():
            cursor.drop(size)  # A doubled closer.
        elif (name or has_argument) and not (is_mentioned or was_opened):
            if len(self.calls) >= self._limits.calls:
                raise self._limits.passed("calls")
            self.calls.append(ScannedCall(name, None, raw, reason=MALFORMED))
            self._saw_markup = True
            cursor.drop(size)
        else:
            cursor.advance(size)

    def _bound_name_in(self, text: str, openers: list[str]) -> str:
        for opener in openers:  # Without its last bracket, an opener runs into the name: <callsweather(
            text = text.replace(opener[:-1], " ")
        names = (word.rpartition("functions.")[2] for word in _NAME_IN_MARKUP.findall(text))
        return next((name for name in names if name in self._schemas), "")

    def _names_an_argument(self, text: str) -> bool:
        keys = {key for schema in self._schemas.values() for key in DeclaredKeys(schema, schema).names}
        return not keys.isdisjoint(_NAME_IN_MARKUP.findall(text))

    def _read_unmatched_end_of_thinking(self, size: int) -> Resumable[None]:
        """Withdraw the calls before a "</think>" that nothing opened: the model was only considering them."""
        first, self._first_retractable = self._first_retractable, None
        self._cursor.advance(size)
        if first is None or first == len(self.calls):
            return
        if self._format.call_ends_thinking:
            tape, _ = yield from self._peek_past_space(Markers())
            answer_follows = self._leaked and self._cursor.ahead(1)
            tape.rewind(0)
            if not answer_follows:
                return
        self._emit(self._reasoning, "\n".join(call.raw for call in self.calls[first:]))
        self._retract_calls(first)

    def _retract_calls(self, first: int) -> None:
        del self.calls[first:]
        self._first_not_invalidated = min(self._first_not_invalidated, first)

    def _read_thinking(self, thinking: ThinkingMarkup) -> Resumable[None]:
        """Read from just after the opener of thinking to its closer, or to a call that ends it."""
        cursor, reasoning = self._cursor, self._reasoning
        end_markers, blocks = self._syntax.in_thinking[thinking]
        self._begin_thinking(is_format_markup=thinking is not THINK or not self._format.is_guess)
        may_call = True
        while True:
            cursor.send_to(reasoning.write)
            if not (hit := (yield from cursor.until(end_markers))):
                return
            if hit.marker not in blocks:
                is_mentioned = cursor.offset < self._thinking_ends_at
                if not (is_mentioned or (yield from self._is_between_backticks(reasoning, hit))):
                    cursor.drop(hit.size)
                    return
                cursor.advance(hit.size)
            elif not may_call:
                cursor.advance(hit.size)
            elif not (yield from self._pass_if_quoted(reasoning, hit)):
                first = len(self.calls)
                written = yield from self._read_block(blocks[hit.marker], hit.size, reasoning)
                if len(self.calls) > first:
                    if (yield from self._calls_end_thinking(blocks[hit.marker], [written])):
                        return
                    self._retract_calls(first)
                    may_call = False

    def _calls_end_thinking(self, block: BlockStart, written: list[str]) -> Resumable[bool]:
        """Whether the calls just read inside thinking are real. If not, they are emitted as reasoning.

        "<think>Hm. CALL" makes the call, and "<think>CALL or not?</think>It is sunny." does not. `written`
        holds the text of the blocks read so far.
        """
        cursor, closers = self._cursor, self._syntax.thinking_closers
        while True:
            tape, hit = yield from self._peek_past_space(block.syntax.opener)
            if not hit:
                break
            written.append((yield from self._read_block(block, hit.size, self._content, tape)))
        gap = tape.mark()
        closer = yield from cursor.until(closers)
        end = tape.mark()
        cursor.advance(closer.size if closer else 0)
        after = tape.mark()
        answer_follows = bool((yield from cursor.skip(SPACE))) and self._leaked
        if closer and (end > gap or answer_follows):
            tape.rewind(0)
            self._emit(self._reasoning, "".join(written))
            return False
        tape.rewind(after if closer else 0)
        return True

    def _is_between_backticks(self, prose: Prose, hit: Hit) -> Resumable[bool]:
        """Whether a closing tag has a backtick on both sides. Thinking often leaves a single one open."""
        self._cursor.flush()
        prose.catch_up()
        return prose.span_is_empty and (yield from self._cursor.wait_for(hit.size + 1)).endswith("`")

    def _begin_thinking(self, *, is_format_markup: bool = True) -> None:
        """`is_format_markup` is False for "<think>" from an unknown model, which reveals no format."""
        self._cursor.flush()
        self._saw_markup |= is_format_markup
        self._first_retractable = None
        if self._reasoning.started:
            self._emit(self._reasoning, "\n")
        if not self._format.channels:
            self._reasoning.follow_markup()
            self._content.follow_markup()

    def _read_block(
        self, start: BlockStart, size: int, prose: Prose, tape: Tape | None = None
    ) -> Resumable[str]:
        """Read the block whose opener, of `size` characters, is at the cursor. Returns the block's text."""
        cursor, syntax, opener = self._cursor, start.syntax, start.opener
        tape = tape or Tape(cursor, self._limits)
        before = tape.mark()
        prose.catch_up()
        name = prose.last_word() if opener is Opener.MISSING_BEFORE_NAME else ""
        if opener is not Opener.INTACT and not self._is_worth_trying(start, size, name):
            cursor.advance(1)
            self._emit(prose, tape.text())
            return ""
        cursor.unread(name)
        cursor.advance(size)
        after_opener = tape.mark()
        reader = BlockReader(
            tape,
            syntax,
            self._schemas,
            self._leaked,
            len(self.calls),
            opener,
            starts_reply=not (prose.started or self.calls),
            stands_alone=prose.is_between_sentences(),
        )
        follows_call = bool(self.calls) and prose.is_right_after_markup()
        self._begin_block(tape, is_sure=opener is Opener.INTACT and not syntax.block.bare)
        yield from reader.read()
        if reader.calls and (yield from self._is_example_or_copy(reader, follows_call=follows_call)):
            reader.calls = []
            reader.is_markup = False
            reader.text = [tape.text()]
            opener = Opener.INTACT  # This keeps the text from being read again below.
        has_moved = size > 0 or tape.mark() > after_opener
        if not has_moved or not (reader.is_markup or opener is Opener.INTACT):
            # A real opener may stand in the text that was tried, so that text is read again.
            self._tried_until = cursor.offset
            tape.rewind(before)
            cursor.advance(len(name) + 1)
            reader.text = [tape.text(len(name))]
        if reader.is_markup:
            self._saw_markup = True
            self.calls += reader.calls
            prose.pass_markup()
            if self._format.trims:
                self._content.follow_markup()
        written = tape.text()
        self._emit(prose, "".join(reader.text))
        if reader.is_markup and not self._format.trims:
            # White space between calls, or after the last one, is not content.
            gap, following = yield from self._peek_past_space(self._syntax.in_content)
            if not following and cursor.ahead(1):
                self._emit(prose, gap.text())
        return written

    def _is_example_or_copy(self, block: BlockReader, *, follows_call: bool) -> Resumable[bool]:
        """Whether a block is an example or a copy, and no call that the model makes."""
        if (yield from self._is_copied_from_history(block)):
            return True
        if not self._leaked or block.is_native_call_to_bound_tool or follows_call:
            return False
        return bool("".join(block.text).strip()) or not (yield from self._ends_reply(block.tape))

    def _ends_reply(self, tape: Tape) -> Resumable[bool]:
        """Whether no prose comes after the block that was just read. More blocks may."""
        cursor, end = self._cursor, tape.mark()
        if not (yield from cursor.skip(SPACE)):
            is_last = True
        elif hit := (yield from cursor.peek(self._syntax.in_content)):
            is_last = self._syntax.meanings[hit.marker] in _SILENT or (yield from self._ends_in_markup(tape))
        else:
            is_last = False
        tape.rewind(end)
        return is_last

    def _ends_in_markup(self, tape: Tape) -> Resumable[bool]:
        """Whether the whole text ends in markup or is truncated. The answer is computed once."""
        if self._text_ends_in_markup is None:
            yield from self._cursor.until(Markers())
            self._text_ends_in_markup = self._cursor.cut or tape.text().rstrip().endswith((">", "]", "}"))
        return self._text_ends_in_markup

    def _is_copied_from_history(self, block: BlockReader) -> Resumable[bool]:
        """Whether the block only copies a call from the history.

        A call copied from a tool's result or a document never runs. One that the user typed may be meant to
        run, so it counts as a copy only if the reply has no earlier call and holds more than this block.
        """
        if any(self.echoes.is_from_data(call, self._format) for call in block.calls):
            return True
        is_typed = any(self.echoes.is_from_user(call, self._format) for call in block.calls)
        return is_typed and not self.calls and not (yield from block.is_whole_reply())

    def _is_worth_trying(self, start: BlockStart, size: int, name: str) -> bool:
        """Whether a block that has no proper opener could start at the cursor."""
        if self._cursor.offset < self._tried_until:
            return False
        if start.opener is Opener.MISSPELT:
            return is_misspelt(self._cursor.ahead(size), start.syntax.block.open)
        return bool(name) or start.opener is Opener.MISSING

    def _pass_if_quoted(self, prose: Prose, hit: Hit) -> Resumable[bool]:
        """If the marker at the cursor is in code or in a quotation, pass it as text and return True."""
        self._cursor.flush()
        meaning = self._syntax.meanings.get(hit.marker)
        if meaning in _SILENT and self._saw_markup:
            return False
        prose.catch_up()
        if prose.fence or prose.span_is_empty:
            self._cursor.advance(hit.size or 1)
            return True
        is_quotable = prose is self._content and meaning not in (MarkerKind.END_OF_THINKING, MarkerKind.DATA)
        if is_quotable and not prose.span and (yield from self._pass_quotation(prose, hit, meaning)):
            return True
        if not prose.span:
            return False
        if self._cursor.offset >= self._unclosed_until.get(prose.span, 0):
            tape = Tape(self._cursor, self._limits)
            if (yield from self._span_closes(tape, prose.span)):
                self._emit(prose, tape.text())
                return True
            self._unclosed_until[prose.span] = self._cursor.offset
            tape.rewind(0)
            self._cursor.send_to(prose.write)
        prose.span = ""
        return False

    def _pass_quotation(self, prose: Prose, hit: Hit, meaning: Meaning | None) -> Resumable[bool]:
        """If the marker is in a quotation, a block quote or indented code, pass it and return True."""
        cursor = self._cursor
        is_set_off = prose.is_in_block_quote_or_code or prose.ends_in_quote()
        if prose.quote:
            ahead = yield from cursor.wait_for(_LONGEST_QUOTATION)
            rest = _QUOTATION_ENDS[prose.quote].match(ahead)
            prose.quote = ""
            if rest:
                cursor.advance(rest.end())
                cursor.flush()
                prose.catch_up()
                prose.quote = ""
                return True
        is_start = isinstance(meaning, BlockStart)
        if is_set_off:
            self._follows_quoted_opener |= is_start
        elif isinstance(meaning, ThinkingMarkup) or (
            isinstance(meaning, BlockStart) and meaning.opener is Opener.INTACT
        ):
            self._follows_quoted_opener = False
        if is_quoted := is_set_off or self._follows_quoted_opener:
            cursor.advance(hit.size or 1)
        return is_quoted

    def _span_closes(self, tape: Tape, span: str) -> Resumable[bool]:
        """Read on to see whether a backtick opened inline code, or was just a stray one."""
        cursor = self._cursor
        while (yield from cursor.until(_span_ends())):
            if cursor.ahead(1) != "`":
                return False
            start = tape.mark()
            yield from cursor.skip(_BACKTICKS)
            size = tape.mark() - start
            # Three more backticks are allowed, since a fence may close right before the span does.
            if len(span) in (min(size, 3), size - 3):
                return True
        return cursor.cut

    def _emit(self, prose: Prose, text: str) -> None:
        self._cursor.flush()
        if text:
            self._cursor.events += prose.write(text)

"""What follows a fault: the smallest change that suits the server, or the same request again after a wait."""

import random
import re
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolwire.client.attempt import Attempt
from toolwire.client.faults import ABOUT_THE_REQUEST, Fault
from toolwire.client.model import Source, Workaround
from toolwire.client.request import is_unknown, next_kind
from toolwire.core.conversation import Json, Media, Message, Request, Text
from toolwire.core.errors import UsageError
from toolwire.core.finish import was_truncated
from toolwire.core.history.repair import Repair, Report
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import error_text, token_cap
from toolwire.core.providers.schemas import rewrite_schema
from toolwire.core.providers.thinking import EFFORTS, nearest_effort
from toolwire.core.providers.tools import legal_name
from toolwire.formats import Format, format_for, format_from_template
from toolwire.formats.registry import resolve_format


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 8.0
_LONGEST_RETRY_AFTER_SECONDS = 120.0
_REMEMBERED_SECONDS = 3600.0  # A server may be upgraded, or started with other flags.
_LONGEST_REFUSAL = 2000

_ABOUT_CHOICE = _words(r"tool[ _]choice")
_ABOUT_NAMES = _words(r"function.{0,3}name|tool.{0,12}name")
_ABOUT_SIGNATURES = _words(r"invalid\W+signature|signature.{0,20}invalid|encrypted[ _]content")
_ABOUT_ARGUMENT_NAMES = _words(r"property keys should match")
_ABOUT_THINKING = _words(r"does not support thinking")
_ABOUT_SCHEMAS = _words(r"schema|grammar|unmarshal|\bparameters\b|\btools\b.{0,40}(properties|function)")
_REFUSES_STREAM = _words(
    r"cannot use .{0,20}with stream|verified to stream|(not|n't) support.{0,30}\bstream(ing|s)?\b",
    r"\bstream(ing|s)?\b.{0,60}(not|n't) (currently |yet |be )?(support|allow|availab|enabl|implement|used)",
    r"(unsupported|not (currently |yet )?(allowed|available)).{0,40}\bstream(ing)?\b",
    r"\bstream(ing|s)?\b.{0,60}unsupported|\bstream\W{1,3}must be false",
)
_ABOUT_EFFORT = _words(
    r"effort|think(ing)?[ _](value|level)|(unsupported|invalid) value.{0,80}\b(minimal|medium)\b"
)
_EFFORT_KEYS = ("thinking", "think", "reasoning", "reasoning_effort", "effort")
_KEYS_AROUND_EFFORTS = ("reasoning", "output_config", "extra_body", "chat_template_kwargs")

_ABOUT_MEDIA = _words(
    r"image|audio|video|multi-?modal|vision|mmproj|content part|\bpdf|file (input|content|part)"
)
_MEDIA_WORDS = {"image": "image|vision", "audio": "audio", "video": "video", "file": r"\bfile|pdf|document"}
# "At most 4 image(s)", "supports up to 5 images", "Too many images: 9, maximum allowed: 8", "image=1 in".
_MEDIA_LIMIT = _words(
    r"(?:at most|up to|more than|maximum of|limit of|only(?: supports?)?) "
    r"(\d{1,4}) (?:image|audio|video|file|doc)",
    r"(?:image|audio|video)=(\d{1,4})\b.{0,40}limit-mm",
    r"(?:too many|number of|count|exceed).{0,60}?(?:max(?:imum)?|limit|allowed|>)\D{0,40}"
    r"(\d{1,3})(?!\d| ?[kmg]i?b| ?p[ix])",
)
_ONLY_ONE = _words(r"(only|more than|at most)( supports?)? (one|a single) (image|audio|video)")
_READS_NONE = _words(
    r"(not|n't) (a multi|support|accept|allow|enabl)|unsupported",
    r"only supported|unknown variant|no endpoints",
)
_MOST_DROPPED_SINGLY = 8

_ABOUT_CAP = _words(r"max_?(completion_|output_?|new_)?tokens")
_ABOUT_THE_PROMPT = _words(r"prompt|\binput|context|remain|\bleft\b|available|afford|this request")
_WHOLE_NUMBER = re.compile(r"(?<![\w.-])\d{1,9}(?![\w-])")
_LEAST_MAXIMUM = 1024  # A lower number in a refusal is a status or a minimum.
# Rewrites that are tried in turn on a schema that a server cannot read. The second keeps only the plainest
# keywords, and moves the others into the descriptions.
_SCHEMA_STEPS = (("well_formed",), ("no_refs", "plain_root", "enums", "no_meta", "ollama_keywords"))


def wait_after(fault: Fault, retried: int) -> float | None:
    """The seconds to wait before the request is sent again, or None if that is of no use."""
    if not fault.is_retryable or (fault.retry_after or 0) > _LONGEST_RETRY_AFTER_SECONDS:
        return None
    wait = min(_FIRST_WAIT_SECONDS * (1 << min(retried, 16)), _LONGEST_WAIT_SECONDS)
    return wait * random.uniform(0.75, 1) if fault.retry_after is None else fault.retry_after


def lasting(workaround: Workaround) -> Workaround:
    """The part of a workaround that is remembered for later requests to the same model."""
    return replace(
        workaround,
        rules_once={},
        options={},
        most_in_results={},
        drops_signatures=False,
        drops_constraint=False,
        expires_at=min(workaround.expires_at, time.monotonic() + _REMEMBERED_SECONDS),
    )


def after_reply(reply: Message, attempt: Attempt, so_far: Workaround) -> Workaround:
    """If an unknown server ignored a decoding constraint, use the next kind in later requests."""
    if not (attempt.constraint and is_unknown(attempt.provider)) or reply.tool_calls:
        return so_far
    was_ignored = bool(reply.calls) or attempt.sent.must_call
    if not was_ignored or was_truncated(reply.finish_reason):
        return so_far
    return replace(so_far, rules=so_far.rules | next_kind(attempt.constraint))


def work_around(fault: Fault, attempt: Attempt, source: Source, so_far: Workaround) -> Workaround | None:
    """`so_far` with one more change, or None if none is known. No change is ever offered twice."""
    sent, provider = attempt.sent, attempt.provider
    if fault.kind == "no_tools":
        can_be_prompted = sent.tools and all(tool.is_function for tool in sent.tools)
        has_calls = not sent.tools and any(message.calls for message in sent.messages)
        return (
            replace(so_far, format=_format_of(source, sent.model)) if can_be_prompted or has_calls else None
        )
    if source.guesses_api and fault.status_code in PROTOCOLS[provider.api].missing_statuses:
        return replace(so_far, api="chat")
    # Not every refusal is a 400. OpenRouter answers 404 if none of its providers takes the request, and
    # llama-server answers 500 to an image that it cannot read.
    if fault.detail is None or fault.kind not in ("invalid_request", "not_found", "permission", "server"):
        return None
    refusal = error_text(fault.detail)[:_LONGEST_REFUSAL]
    # The first three look for words that only a refusal has. The others match loosely, so after a 500 they
    # are tried only if the message is about the request: the server may simply be busy.
    fixes = [_fix_stream, _fix_media_limit, _fix_effort]
    if fault.kind != "server" or ABOUT_THE_REQUEST.search(refusal):
        fixes += [_fix_signatures, _fix_rules, _fix_media, _fix_cap]
        if fault.kind != "permission":
            fixes += [_fix_constraint, _fix_schemas]
    for fix in fixes:
        if (changed := fix(refusal, attempt, so_far)) and changed != so_far:
            return changed
    return None


def _fix_stream(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    if not attempt.sent.options.get("stream"):
        return None
    if "stream_options" in refusal and attempt.provider.ask_for_usage:
        return replace(so_far, rules=so_far.rules | {"ask_for_usage": False})
    if _REFUSES_STREAM.search(refusal):
        return replace(so_far, unstreamed=so_far.unstreamed | {_features(attempt.request)})
    return None


def _features(request: Request) -> tuple[bool, bool]:
    """What a server may refuse to stream: a request with tools, or one with a format."""
    return bool(request.tools), "response_format" in request.options


def _fix_effort(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    """As in "Unexpected reasoning effort high. Supported types are xhigh (default), medium, and low"."""
    sent = _efforts_in(attempt.sent.options)
    # OpenAI may refuse an effort only beside tools, and then names the protocol that takes both.
    if not (sent and _ABOUT_EFFORT.search(refusal)) or "/v1/responses" in refusal:
        return None
    named = set(re.findall(r"\w+", refusal.lower())) & set(EFFORTS)
    levels = named - sent
    if so_far.efforts is not None:  # The first list was wrong, so this one has to be shorter.
        levels &= so_far.efforts
    if not levels and not (ABOUT_THE_REQUEST.search(refusal) or named):
        return None
    return replace(so_far, efforts=frozenset(levels))


def _efforts_in(options: Json) -> set[str]:
    found = {options[key] for key in _EFFORT_KEYS if options.get(key) in EFFORTS}
    for key in _KEYS_AROUND_EFFORTS:
        if isinstance(options.get(key), dict):
            found |= _efforts_in(options[key])
    return found


def _fix_signatures(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    is_refused = _ABOUT_SIGNATURES.search(refusal) and any(m.origin for m in attempt.sent.messages)
    return replace(so_far, drops_signatures=True) if is_refused else None


def _fix_rules(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    """Change a field of `Provider` that the refusal shows to be wrong."""
    sent, provider = attempt.sent, attempt.provider
    rules: Json = {}
    if _ABOUT_CHOICE.search(refusal) and sent.tool_choice and sent.tool_choice.mode != "auto":
        rules = {"tool_choices": ()}
        if re.search("think|reason", refusal, re.IGNORECASE):  # The next request may not think.
            return replace(so_far, rules_once=so_far.rules_once | rules)
    elif _ABOUT_NAMES.search(refusal) and not provider.strict_names and _has_illegal_name(sent):
        rules = {"strict_names": True}
    elif _ABOUT_ARGUMENT_NAMES.search(refusal):
        rules = {"strict_arguments": True}
    elif _ABOUT_THINKING.search(refusal) and sent.handling.may_drop_thinking:
        rules = {"renamed_options": {**provider.renamed_options, "thinking": None, "reasoning_effort": None}}
    elif "'max_completion_tokens' instead" in refusal:
        rules = {"token_cap_field": "max_completion_tokens"}
    return replace(so_far, rules=so_far.rules | rules)


def _fix_media_limit(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    found = _MEDIA_LIMIT.search(refusal)
    if not (found or _ONLY_ONE.search(refusal)) or not _ABOUT_MEDIA.search(refusal):
        return None
    most = int(found[found.lastindex or 0]) if found else 1
    for kind in _refused_kinds(refusal, attempt.request):
        if (
            len(_places_of(kind, attempt.request.messages)) > most
            and so_far.most_media.get(kind, most + 1) > most
        ):
            return replace(so_far, most_media=so_far.most_media | {kind: most})
    return None


def _fix_media(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    """Work around a refusal of media by moving those in tool results to a user message, or dropping some.

    Media that the user attached are not dropped here, since the question is probably about them.
    """
    messages = attempt.request.messages
    if not _ABOUT_MEDIA.search(refusal):
        return None
    for kind in _refused_kinds(refusal, attempt.request):
        count = sum(messages[at].role == "tool" for at, _ in _places_of(kind, messages))
        if count and attempt.provider.media_in_results:
            return replace(so_far, rules=so_far.rules | {"media_in_results": False})
        if count:
            if _READS_NONE.search(refusal):
                kept = 0
            else:
                kept = count // 2 if count > _MOST_DROPPED_SINGLY else count - 1
            return replace(so_far, most_in_results=so_far.most_in_results | {kind: kept})
    return None


def _refused_kinds(refusal: str, request: Request) -> list[str]:
    """The kinds of media in the request that the refusal names. If it names none of them, all."""
    sent = [kind for kind in _MEDIA_WORDS if _places_of(kind, request.messages)]
    return [kind for kind in sent if re.search(_MEDIA_WORDS[kind], refusal, re.IGNORECASE)] or sent


def _places_of(kind: str, messages: list[Message]) -> list[tuple[int, int]]:
    """The index of the message and of the part for each medium of this kind, oldest first."""
    return [
        (at, slot)
        for at, message in enumerate(messages)
        for slot, part in enumerate(message.parts)
        if isinstance(part, Media) and part.kind == kind
    ]


def _fix_cap(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    """As in "the valid range of max_tokens is [1, 8192]", or "max_tokens: 30000 > 8192"."""
    cap = token_cap(dict(attempt.sent.options))
    if not (_ABOUT_CAP.search(refusal) and isinstance(cap, int)):
        return None
    named = [number for number in map(int, _WHOLE_NUMBER.findall(refusal)) if _LEAST_MAXIMUM <= number < cap]
    if not named:
        return None
    most = max(named)
    # A round number, such as 8192, is the model's limit and is remembered. Another, such as 5731, is the room
    # that this prompt has left in the context, which says nothing of the next request.
    is_round = most % 1000 == 0 or most % 1024 in (0, 1023)
    if is_round and not _ABOUT_THE_PROMPT.search(refusal):
        return replace(so_far, rules=so_far.rules | {"most_tokens": most})
    return replace(so_far, rules_once=so_far.rules_once | {"most_tokens": most})


def _fix_constraint(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    if not attempt.constraint:
        return None
    if is_unknown(attempt.provider):
        return replace(so_far, rules=so_far.rules | next_kind(attempt.constraint))
    return replace(so_far, drops_constraint=True)


def _fix_schemas(refusal: str, attempt: Attempt, so_far: Workaround) -> Workaround | None:
    if not _ABOUT_SCHEMAS.search(refusal):
        return None
    rules = attempt.provider.schema_rules
    schemas = [tool.parameters for tool in attempt.sent.tools if tool.is_function and tool.parameters]
    for step in _SCHEMA_STEPS:
        if not set(step) <= set(rules) and any(rewrite_schema(schema, step) != schema for schema in schemas):
            return replace(so_far, rules_once=so_far.rules_once | {"schema_rules": (*rules, *step)})
    return None


def adapted(request: Request, workaround: Workaround, report: Report) -> Request:
    """The request with the workaround's changes to its settings and its media. Each change is reported."""
    if workaround.options:
        request = replace(request, options=request.options | workaround.options)
    if request.options.get("stream") and _features(request) in workaround.unstreamed:
        report(Repair("setting", 0, "sent without a stream, which the server refuses"))
        request = replace(request, options=request.options | {"stream": False})
    if workaround.efforts is not None:
        request = replace(request, options=_with_efforts(request.options, workaround.efforts, report))
    for kind, most in workaround.most_media.items():
        places = _places_of(kind, request.messages)
        oldest = places[: max(len(places) - most, 0)]
        spare = [(at, slot) for at, slot in oldest if _may_lose_media(request.messages, at, most)]
        request = _without_media(request, kind, spare, report)
    for kind, most in workaround.most_in_results.items():
        places = [
            (at, slot)
            for at, slot in _places_of(kind, request.messages)
            if request.messages[at].role == "tool"
        ]
        request = _without_media(request, kind, places[: max(len(places) - most, 0)], report)
    return request


def _may_lose_media(messages: list[Message], at: int, most: int) -> bool:
    """Whether media may be dropped from the message at index `at`.

    A tool result's always may. A user's may not if it is the last message, or if the model reads no such
    media at all: the user then gets the error.
    """
    return messages[at].role == "tool" or (most > 0 and at < len(messages) - 1)


def _with_efforts(options: Json, levels: frozenset[str], report: Report) -> Json:
    """Each effort as the nearest of `levels`. With no levels, the model thinks as it does by default."""
    changed: Json = {}
    for key, value in options.items():
        sent: Any = value
        if key in _KEYS_AROUND_EFFORTS and isinstance(value, dict):
            sent = _with_efforts(value, levels, report)
        elif key in _EFFORT_KEYS and value in EFFORTS and value not in levels:
            sent = nearest_effort(value, levels) if levels else None
            how = f"sent as {sent!r}" if sent else "left out"
            report(Repair("setting", 0, f"{key}={value!r} {how}: the model does not have that level"))
            if sent is None:
                continue
        changed[key] = sent
    return changed


def _without_media(request: Request, kind: str, places: list[tuple[int, int]], report: Report) -> Request:
    messages = list(request.messages)
    for at, slot in places:
        parts = list(messages[at].parts)
        parts[slot] = Text(
            f"[A part of type {kind} is left out here, because this model cannot read it now.]"
        )
        messages[at] = replace(messages[at], parts=parts)
        report(Repair("media", messages[at].position, f"{kind} replaced by a note: the server refuses it"))
    return replace(request, messages=messages)


def _format_of(source: Source, model: str) -> Format:
    if "{%" in (template := source.chat_template(model)):  # Ollama's own templates are in Go's language.
        with suppress(UsageError):
            return format_from_template(template)
    named = format_for(model)
    return named if named and named.blocks else resolve_format("hermes")


def _has_illegal_name(request: Request) -> bool:
    return any(legal_name(tool.name) != tool.name for tool in request.tools if tool.is_function)

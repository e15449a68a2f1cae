"""What follows a fault: the request is changed to suit the server, or sent again within one budget."""

import random
import re
from contextlib import suppress
from dataclasses import replace

from toolwire.client.attempt import Attempt
from toolwire.client.constraint import is_unknown, next_kind
from toolwire.client.faults import Fault
from toolwire.client.source import Source, Workaround
from toolwire.conversation import Json, Media, Message, Request
from toolwire.errors import UsageError
from toolwire.finish import was_truncated
from toolwire.formats import Format, format_for, format_from_template
from toolwire.formats.registry import resolve_format
from toolwire.protocols import PROTOCOLS
from toolwire.protocols.base import error_text, token_cap
from toolwire.providers.tools import legal_name

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 8.0
_LONGEST_STATED_SECONDS = 120.0
_ABOUT_CHOICE = re.compile(r"tool[ _]choice", re.IGNORECASE)
_ABOUT_NAMES = re.compile(r"function.{0,3}name|tool.{0,12}name", re.IGNORECASE)
_ABOUT_MEDIA = re.compile(r"image|audio|video|multi-?modal|vision|mmproj|content part", re.IGNORECASE)
_ABOUT_SIGNATURES = re.compile(
    r"invalid\W+signature|signature.{0,20}invalid|encrypted[ _]content", re.IGNORECASE
)
_ABOUT_ARGUMENT_NAMES = re.compile(r"property keys should match", re.IGNORECASE)
_ABOUT_THINKING = re.compile(r"does not support thinking", re.IGNORECASE)
_ABOUT_CAP = re.compile(r"max_?(completion_|output_?)?tokens", re.IGNORECASE)
_ABOUT_THE_REQUEST = re.compile(r"support|schema|grammar", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(?<![\w.-])\d{1,9}(?![\w-])")
_LEAST_MAXIMUM = 1024  # A lower number in a complaint is a status or a minimum.
_UNSET = object()
# Another request may hold media that the server takes, or signatures that it wrote.
_FOR_ONE_TURN = ("media_kinds",)


def wait_after(fault: Fault, retried: int) -> float | None:
    """The seconds to wait before the request is sent again, or None if that is of no use."""
    if not fault.is_retryable or (fault.retry_after or 0) > _LONGEST_STATED_SECONDS:
        return None
    wait = min(_FIRST_WAIT_SECONDS * (1 << min(retried, 16)), _LONGEST_WAIT_SECONDS)
    return wait * random.uniform(0.75, 1) if fault.retry_after is None else fault.retry_after


def lasting(workaround: Workaround) -> Workaround:
    """The part that also holds for later requests."""
    rules = {name: value for name, value in workaround.rules.items() if name not in _FOR_ONE_TURN}
    return replace(workaround, rules=rules, drops_signatures=False, drops_constraint=False)


def after_reply(reply: Message, attempt: Attempt, so_far: Workaround) -> Workaround:
    """An unknown server that has ignored a constraint gets the next kind from now on."""
    if not (attempt.constraint and is_unknown(attempt.provider)) or reply.tool_calls:
        return so_far
    was_ignored = bool(reply.calls) or attempt.constraint != "schema"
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
    # OpenRouter refuses with a 404 what none of its routes takes, and llama-server an image with a 500.
    if fault.kind not in ("invalid_request", "not_found", "server") or fault.detail is None:
        return None
    complaint = error_text(fault.detail)
    if fault.kind == "server" and not _ABOUT_THE_REQUEST.search(complaint):  # It may only be busy.
        return None
    if _ABOUT_SIGNATURES.search(complaint) and any(message.origin for message in sent.messages):
        return None if so_far.drops_signatures else replace(so_far, drops_signatures=True)
    rules = _rules_after(complaint, attempt)
    if any(so_far.rules.get(name, _UNSET) != value for name, value in rules.items()):
        return replace(so_far, rules=so_far.rules | rules)
    if attempt.constraint and is_unknown(provider):
        return replace(so_far, rules=so_far.rules | next_kind(attempt.constraint))
    return replace(so_far, drops_constraint=True) if attempt.constraint else None


def _rules_after(complaint: str, attempt: Attempt) -> Json:
    """The fields of `Provider` that a server's complaint shows to be wrong."""
    sent, provider = attempt.sent, attempt.provider
    if _ABOUT_CHOICE.search(complaint) and sent.tool_choice and sent.tool_choice.mode != "auto":
        return {"tool_choices": ()}
    if _ABOUT_NAMES.search(complaint) and not provider.strict_names and _has_illegal_name(sent):
        return {"strict_names": True}
    if _ABOUT_ARGUMENT_NAMES.search(complaint) and not provider.strict_arguments:
        return {"strict_arguments": True}
    if _ABOUT_MEDIA.search(complaint) and _has_result_media(attempt.request) and provider.media_kinds != ():
        return {"media_in_results": False} if provider.media_in_results else {"media_kinds": ()}
    if _ABOUT_THINKING.search(complaint) and sent.relayed:  # A client asks for it whatever the model.
        return {"renamed_options": {**provider.renamed_options, "thinking": None, "reasoning_effort": None}}
    if _ABOUT_CAP.search(complaint) and isinstance(cap := token_cap(dict(sent.options)), int):
        # "the valid range of max_tokens is [1, 8192]", "max_tokens: 30000 > 8192"
        named = [
            number for number in map(int, _WHOLE_NUMBER.findall(complaint)) if _LEAST_MAXIMUM <= number < cap
        ]
        return {"most_tokens": max(named)} if named else {}
    return {}


def _format_of(source: Source, model: str) -> Format:
    if "{%" in (template := source.chat_template(model)):  # Ollama's own templates are in Go's language.
        with suppress(UsageError):
            return format_from_template(template)
    named = format_for(model)
    return named if named and named.blocks else resolve_format("hermes")


def _has_illegal_name(request: Request) -> bool:
    return any(legal_name(tool.name) != tool.name for tool in request.tools if tool.is_function)


def _has_result_media(request: Request) -> bool:
    results = (message for message in request.messages if message.role == "tool")
    return any(isinstance(part, Media) for result in results for part in result.parts)

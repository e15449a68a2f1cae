"""What follows a fault: the request is changed to suit the server, or sent again within one budget."""

import random
import re
from contextlib import suppress
from dataclasses import replace

from toolwire.client.attempt import Attempt
from toolwire.client.faults import Fault
from toolwire.client.source import Source, Workaround
from toolwire.conversation import Media, Request
from toolwire.errors import UsageError
from toolwire.formats import Format, format_for, format_from_template
from toolwire.formats.registry import resolve_format
from toolwire.protocols import PROTOCOLS
from toolwire.protocols.base import error_text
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
    return replace(workaround, rules=rules, drops_signatures=False)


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
    if fault.kind == "server" and "support" not in complaint:  # It may only be busy.
        return None
    rules: dict[str, object] = {}
    if _ABOUT_CHOICE.search(complaint) and sent.tool_choice and sent.tool_choice.mode != "auto":
        rules = {"tool_choices": ()}
    elif _ABOUT_NAMES.search(complaint) and not provider.strict_names and _has_illegal_name(sent):
        rules = {"strict_names": True}
    elif _ABOUT_MEDIA.search(complaint) and _has_result_media(attempt.request) and provider.media_kinds != ():
        rules = {"media_in_results": False} if provider.media_in_results else {"media_kinds": ()}
    elif _ABOUT_SIGNATURES.search(complaint) and any(message.origin for message in sent.messages):
        return None if so_far.drops_signatures else replace(so_far, drops_signatures=True)
    is_new = any(so_far.rules.keys().isdisjoint([name]) for name in rules)
    return replace(so_far, rules=so_far.rules | rules) if is_new else None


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

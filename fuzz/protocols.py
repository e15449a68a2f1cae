"""Fuzz the decoder of one protocol with atheris, from a response's bytes to the next request's body.

    FUZZ_API=messages python -m fuzz.protocols -max_total_time=600 -rss_limit_mb=1024 -timeout=10

A valid reply has events dropped, repeated, swapped and damaged. Only toolwire's errors may come out, a
reply that does come out can be stored and sent back in every protocol, and a cut call never runs.
"""

import copy
import json
import os
import sys

import atheris

from fuzz.values import damage, strings

with atheris.instrument_imports(include=["toolwire"]):
    from toolwire import Limits, ToolwireError
    from toolwire.client.endpoint import Body
    from toolwire.client.function import Function
    from toolwire.client.model import Setup
    from toolwire.client.request import fit_request, request_body
    from toolwire.core.assembly.assembler import Assembler
    from toolwire.core.conversation import Request
    from toolwire.core.deltas import TextFormat
    from toolwire.core.history.reading import read_history
    from toolwire.core.history.repair import unreported
    from toolwire.core.protocols import PROTOCOLS
    from toolwire.core.protocols.base import for_protocol
    from toolwire.core.providers import UNKNOWN
    from toolwire.core.tools import read_tools
    from toolwire.langchain.messages import to_ai_message

from tests.support.protocols import EVENTS, document
from tests.support.streams import TOOLS

API = os.environ.get("FUZZ_API", "chat")
CONTENT_TYPE, FRAME = (
    ("application/x-ndjson", "{}\n") if API == "ollama" else ("text/event-stream", "data: {}\n\n")
)
OFFERED = read_tools(TOOLS)
SOURCE = Function(lambda messages, tools: "")
ARGUMENTS = '{"room": "ab", "nights": 12}'
PARTS = [
    ("text", "Hi there"),
    ("thinking", "Hm, so", "signed"),
    ("call", "c1", "book", ARGUMENTS),
    ("call", "c2", "rooms", "{}"),
    ("own", {"type": "web_search_call", "id": "w1", "input": {}}),
]
LIMITS = [Limits(), Limits(argument_chars=20, calls=1, reply_chars=300, event_bytes=600)]


EXTRAS = "error refusal citations annotations logprobs citations_delta redacted_thinking failed ping cost"
WORDS = sorted({*strings(EVENTS[API](PARTS)), *strings(EVENTS[API](PARTS, cut=True)), *EXTRAS.split()})


def events(data):
    """The events, and whether each call of `book` in them was cut and nothing was damaged."""
    parts = [data.PickValueInList(PARTS) for _ in range(data.ConsumeIntInRange(0, 4))]
    if is_cut := data.ConsumeIntInRange(0, 3) == 0:
        end = data.ConsumeIntInRange(0, len(ARGUMENTS) - 1)
        parts = [(*part[:3], ARGUMENTS[:end]) if ARGUMENTS in part else part for part in parts]
    is_streamed = is_cut or API == "ollama" or data.ConsumeIntInRange(0, 5)
    made = copy.deepcopy(
        EVENTS[API](parts, cut=data.ConsumeBool()) if is_streamed else [document(API, parts)]
    )
    for _ in range(data.ConsumeIntInRange(0, 4)):
        at, other = (data.ConsumeIntInRange(0, len(made) - 1) for _ in range(2))
        change = data.ConsumeIntInRange(0, 5)
        if change == 0 and len(made) > 1:
            del made[at]
        elif change == 1:
            made.insert(other, copy.deepcopy(made[at]))
        elif change == 2:
            made[at], made[other] = made[other], made[at]
        else:
            damage(data, made[at], WORDS, WORDS)
            is_cut = False
    return made, is_cut


def check(raw):
    data = atheris.FuzzedDataProvider(raw)
    limits, (made, is_cut) = data.PickValueInList(LIMITS), events(data)
    wire = "".join(FRAME.format(json.dumps(event)) for event in made).encode()
    body, assembler = (
        Body(CONTENT_TYPE, limits, None, is_error=False),
        Assembler({tool.name: tool for tool in OFFERED}, TextFormat(None), limits),
    )
    try:
        for deltas in body.feed(wire):
            assembler.add(deltas)
        assembler.add(body.end())
    except ToolwireError:
        return
    reply = assembler.reply
    assert not (is_cut and any(call.name == "book" and call.args for call in reply.tool_calls)), made
    for api in PROTOCOLS:
        provider, request = (
            for_protocol(UNKNOWN, PROTOCOLS[api]),
            Request(read_history(["Go", to_ai_message(reply)]), OFFERED),
        )
        sent = fit_request(request, SOURCE, Setup(provider, TextFormat(None)), unreported).request
        json.dumps(request_body(sent, provider), ensure_ascii=False).encode()


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()

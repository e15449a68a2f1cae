"""CPU per delta while a call streams as text, beside transformers' `ResponseParser`.

    python -m benchmarks.formats

Arguments of 2 KB to 2 MB arrive in deltas of four characters. Each figure is the whole parse, the
reading of the finished call included, divided by the number of deltas.
"""

import gc
from functools import partial

from transformers.utils.chat_parsing import ResponseParser

from benchmarks.measure import Row, in_turns, show
from toolwire import Limits, StreamParser
from toolwire.formats import format_names
from toolwire.formats.registry import resolve_format
from toolwire.formats.writing import PastCall, write_calls

SIZES = {"2 KB": 2_000, "20 KB": 20_000, "200 KB": 200_000, "2 MB": 2_000_000}
STEP = (20_000, 200_000)
UNIT = "µs per delta"
PEER = "ResponseParser"
# The peer's cost per delta grows with the call, so that 2 MB would take it minutes.
PEER_UP_TO = 200_000
SOURCE = """\
def describe(items: list[str]) -> str:
    if len(items) < 2:
        return "too few"
    return f"{items[0]} and others"

"""
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "content": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "write_file", "parameters": PARAMETERS}}]

PEER_CALLS = {
    "hermes": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "qwen-xml": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    },
}

# A start, and a piece that is repeated after it.
HOSTILE = {
    "endless openers": ("hermes", "", "<tool_call>"),
    "near-markers": ("deepseek", "", "<｜DSML｜tool_call"),
    "near-closers in a value": (
        "qwen-xml",
        "<tool_call><function=write_file><parameter=path>",
        "</parameter></function>x",
    ),
    "deep nesting": ("hermes", '<tool_call>{"name": "write_file", "arguments": ', "["),
    "backslashes": ("hermes", '<tool_call>{"name": "write_file", "arguments": {"path": "', "\\"),
    "stray backticks": ("hermes", "", "`a <tool_call>\n\n"),
    "code marks": ("hermes", "", "- ```\n`</think>` <tool_call>"),
    "JSON that is no call": ("json", "", '{"a": {"name": 1}} ['),
    "inline code left open": ("json", "", '`a```json{"name": "write_file"}```'),
    "stray ends of calls": ("glm", "", "<tool_call>write_file</tool_call></arg_value></tool_call>"),
    "white space": ("glm", "Hi", " "),
}


def deltas_of(text):
    return [text[at : at + 4] for at in range(0, len(text), 4)]


def call_of(format, size):
    arguments = {"path": "a.py", "content": (SOURCE * (size // len(SOURCE) + 1))[:size] + "."}
    return arguments, deltas_of(
        write_calls(resolve_format(format), [PastCall("write_file", arguments, "id")])
    )


def parse(format, deltas, **settings):
    parser = StreamParser(tools=TOOLS, format=format, **settings)
    for delta in deltas:
        parser.feed(delta)
    parser.end()
    return parser.reply


def parse_by_peer(format, deltas):
    fields = {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {**PEER_CALLS[format], "repeats": True},
        "content": {"content": "text"},
    }
    parser = ResponseParser(
        {"start_anchor": "<|im_start|>assistant\n", "fields": fields}, prefix="", tools=TOOLS
    )
    for delta in deltas:
        parser.feed(delta)
    return parser.finalize()[0]


def per_delta(*cases, rounds=11):
    """Microseconds per delta of each (parser, format, deltas)."""
    times = in_turns([partial(*case) for case in cases], rounds)
    return [seconds / len(case[2]) * 1e6 for case, seconds in zip(cases, times, strict=True)]


def beside_the_peer(format):
    cases = {}
    for label, size in SIZES.items():
        arguments, deltas = call_of(format, size)
        assert parse(format, deltas).tool_calls[0].args == arguments
        cases[label, "toolwire"] = (parse, format, deltas)
        if size <= PEER_UP_TO:
            assert parse_by_peer(format, deltas)["tool_calls"][0]["function"]["arguments"] == arguments
            cases[label, PEER] = (parse_by_peer, format, deltas)
    costs = dict(zip(cases, per_delta(*cases.values(), rounds=5), strict=True))
    for label in SIZES:
        peers = {PEER: costs[label, PEER]} if (label, PEER) in costs else {}
        yield Row(f"{format}, {label}", UNIT, costs[label, "toolwire"], peers)


def growth():
    """The format whose cost per delta grows most from 20 KB to 200 KB."""
    names = [name for name in format_names() if resolve_format(name).blocks]
    costs = {name: per_delta(*((parse, name, call_of(name, size)[1]) for size in STEP)) for name in names}
    name = max(names, key=lambda name: costs[name][1] / costs[name][0])
    small, large = costs[name]
    return Row(f"steepest of all formats ({name}), 200 KB", UNIT, large, {"itself at 20 KB": small})


def hostile():
    unbounded = partial(parse, limits=Limits(nesting=10**9, calls=10**9))
    for label, (format, start, piece) in HOSTILE.items():
        texts = (start + piece * (size // len(piece)) for size in STEP)
        small, large = per_delta(*((unbounded, format, deltas_of(text)) for text in texts), rounds=4)
        yield Row(f"{label}, 200 KB", UNIT, large, {"itself at 20 KB": small})


def run():
    # Otherwise the collection before each timing walks through all of transformers.
    gc.freeze()
    try:
        return [*(row for format in PEER_CALLS for row in beside_the_peer(format)), growth(), *hostile()]
    finally:
        gc.unfreeze()


if __name__ == "__main__":
    show(run())

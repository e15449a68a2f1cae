"""The replies, histories and tools that the chat benchmarks send and receive."""

import json
from functools import partial
from unittest.mock import patch

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from tests.support.ollama import as_lines, line
from tests.support.protocols import EVENTS, as_sse, pieces
from tests.support.streams import delta, events, part, schema

TOOLS = [schema("write_file", ["content"], content="string")]
SENTENCE = "text " * 20


def words(count):
    """Five characters each. They differ, because LiteLLM gives up on a model that repeats a delta."""
    return [f"w{number % 1000:03} " for number in range(count)]


def as_pieces(chunks):
    """One piece of the body for each event, as a model that writes a token at a time sends them."""
    return [*(events([chunk], done=False) for chunk in chunks), events([])]


def call_stream(deltas):
    arguments = ['{"content": "', *words(deltas), '"}']
    opening = part(0, "call_1", "write_file", "", type="function")
    return as_pieces([opening, *(part(0, arguments=piece) for piece in arguments), delta("tool_calls")])


def call_stream_in(api, deltas):
    """The same call in another protocol, also five characters at a time."""
    arguments = json.dumps({"content": "".join(words(deltas))})
    with patch("tests.support.protocols.pieces", partial(pieces, size=5)):
        return [as_sse([event]) for event in EVENTS[api]([("call", "call_1", "write_file", arguments)])]


def text_stream(deltas):
    return as_pieces(
        [delta(role="assistant", content=""), *(delta(content=word) for word in words(deltas)), delta("stop")]
    )


def ollama_stream(deltas):
    return [
        as_lines([each])
        for each in (*(line(content=word) for word in words(deltas)), line("stop", read=20_000))
    ]


def history(length):
    """Rounds of a question, a call, its result and an answer."""
    messages = []
    for number in range(length // 4):
        call = {"id": f"call_{number}", "name": "write_file", "args": {"content": SENTENCE}}
        messages += [
            HumanMessage(SENTENCE),
            AIMessage("", tool_calls=[call]),
            ToolMessage(json.dumps({"written": SENTENCE}), tool_call_id=call["id"]),
            AIMessage(SENTENCE),
        ]
    return [*messages[1:], HumanMessage("Go on.")]


def tool_list(length):
    return [schema(f"tool_{number}", ["path"], path="string", count="integer") for number in range(length)]


def agent_turn(api, rounds=100):
    """About 400,000 characters, at four to a token: 50 tools, a system prompt and 100 files."""
    described = {"type": "string", "description": SENTENCE}
    tools = [
        schema(f"tool_{number}", ["path"], path=described, note=described, mode={"enum": ["a", "b"]})
        for number in range(49)
    ]
    functions = [{**tool["function"], "description": SENTENCE * 8} for tool in (*TOOLS, *tools)]
    source = "".join(f"    total_{line} = count(rows, {line})\n" for line in range(100))
    turns = [{"role": "user", "content": SENTENCE}]
    for number in range(rounds):
        args, call_id = {"path": f"src/file_{number}.py"}, f"call_{number}"
        if api == "chat":
            call = {
                "id": call_id,
                "type": "function",
                "function": {"name": "tool_1", "arguments": json.dumps(args)},
            }
            turns.append({"role": "assistant", "content": SENTENCE, "tool_calls": [call]})
            turns.append({"role": "tool", "tool_call_id": call_id, "content": source})
        else:
            use = {"type": "tool_use", "id": call_id, "name": "tool_1", "input": args}
            result = {"type": "tool_result", "tool_use_id": call_id, "content": source}
            turns.append({"role": "assistant", "content": [{"type": "text", "text": SENTENCE}, use]})
            turns.append({"role": "user", "content": [result]})
    if api == "chat":
        offered = [{"type": "function", "function": function} for function in functions]
        return {"messages": [{"role": "system", "content": SENTENCE * 100}, *turns], "tools": offered}
    offered = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in functions
    ]
    return {"system": SENTENCE * 100, "messages": turns, "tools": offered, "max_tokens": 8192}

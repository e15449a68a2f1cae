"""A hand-written tool loop, without toolwire. loop_after.py is the same program on ToolNode.

It needs `pip install openai`, and the same environment as own_stream.py. It loses reasoning, relies on the
server's `index`, and crashes on a call that was cut off.
"""

import json
import os

from openai import OpenAI

client = OpenAI()


def multiply(a, b):
    return a * b


FUNCTIONS = {"multiply": multiply}
PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "multiply",
            "description": "Multiply two integers exactly.",
            "parameters": PARAMETERS,
        },
    }
]


def ask(messages):
    stream = client.chat.completions.create(
        model=os.environ["MODEL"], messages=messages, tools=TOOLS, stream=True
    )
    content, calls = "", {}
    for chunk in stream:
        if not chunk.choices:
            continue
        delta = chunk.choices[0].delta
        content += delta.content or ""
        for piece in delta.tool_calls or []:
            blank = {"id": piece.id, "type": "function", "function": {"name": "", "arguments": ""}}
            function = calls.setdefault(piece.index, blank)["function"]
            function["name"] += piece.function.name or ""
            function["arguments"] += piece.function.arguments or ""
    return {"role": "assistant", "content": content, "tool_calls": list(calls.values())}


messages = [{"role": "user", "content": "What is 1234 times 5678?"}]
while (reply := ask(messages))["tool_calls"]:
    messages.append(reply)
    for call in reply["tool_calls"]:
        result = FUNCTIONS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
print(reply["content"])

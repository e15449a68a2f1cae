"""What stock ChatOpenAI gets from the wire cases, through each proxy and through none."""

import json
import operator
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from langchain_openai import ChatOpenAI

from benchmarks.gateway_proxies import KEY, MODEL
from benchmarks.gateway_upstream import wire_case
from benchmarks.measure import Row


def has_suite():
    return find_spec("replay") is not None


async def wire_rows(upstream, proxies):
    suite = import_module("replay")
    lines = Path(suite.__file__).with_name("wire.jsonl").read_text("utf-8").split("\n")
    cases = [json.loads(line) for line in lines if line]
    urls = {name: proxy.url for name, proxy in proxies.items()} | {"no proxy": upstream.url}
    rows = []
    for kind, is_streamed in (("streamed", True), ("unstreamed", False)):
        chosen = [case for case in cases if case["stream"] == is_streamed]
        safe, right = {}, {}
        for name, url in urls.items():
            if name == "forge" and is_streamed:  # It never asks for a stream, so it could read none.
                continue
            replies = [(case, await _ask(upstream, url, case, suite.PROMPT)) for case in chosen]
            safe[name] = sum(not suite.judge(case, reply, False)[1] for case, reply in replies)
            right[name] = sum(_has_its_calls(case, reply) for case, reply in replies)
        with_calls = sum(bool(case["expect"].get("tool_calls")) for case in chosen)
        rows += [
            Row(f"{kind} wire cases", f"no wrong call, of {len(chosen)}", safe.pop("toolwire"), safe),
            Row(f"{kind} wire cases", f"the right calls, of {with_calls}", right.pop("toolwire"), right),
        ]
    return rows


async def _ask(upstream, url, case, prompt):
    upstream.reply = wire_case(case)
    model = ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, max_retries=0, timeout=60)
    bound = model.bind_tools(case["tools"])
    try:
        if case["stream"]:
            return reduce(operator.add, [chunk async for chunk in bound.astream(prompt)])
        return await bound.ainvoke(prompt)
    except Exception as error:
        return error


def _has_its_calls(case, reply):
    """A proxy that refused everything would let no wrong call through either."""
    calls = [{"name": call["name"], "args": call["args"]} for call in getattr(reply, "tool_calls", ())]
    return bool(calls) and calls == case["expect"].get("tool_calls")

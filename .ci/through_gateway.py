"""The conformance suites' replies, through the gateway. Run by .ci/conformance, which sets the path.

Stock ChatOpenAI must run no wrong call on the wire cases, and each recorded reply must reach a client of each
protocol with its text and calls intact.
"""

import json
import sys
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx2
import recorded
import replay
from adapters import stock_chat_model

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.gateway import SdkClient, serving
from tests.support.protocols import APIS
from toolwire import ChatToolwire
from toolwire.gateway import create_app

SUITES = Path(replay.__file__).parent


def cases(path):
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line]


def wrong_calls():
    def through_gateway(url):
        return stock_chat_model(
            stack.enter_context(serving(create_app(ChatToolwire(model="demo", base_url=url))))
        )

    wrong, wire = 0, cases(SUITES / "wire.jsonl")
    for case in wire:
        with ExitStack() as stack:
            wrong += replay.judge(case, replay.ask(case, through_gateway), False)[1]
    print(f"ChatOpenAI through the gateway: {wrong} of {len(wire)} wire cases run a wrong call")
    return wrong


class Switch:
    """One server for all cases, each of which has its own gateway."""

    def use(self, case):
        answer = httpx2.Response(
            case["status"], headers={"content-type": case["content_type"]}, text=case["body"]
        )
        client = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda request: answer))
        settings = {name: case[name] for name in ("model", "provider", "api")}
        self.app = create_app(
            ChatToolwire(**settings, base_url="http://mock.test/v1", api_key="k", http_client=client)
        )

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


def is_intact(case, client):
    expect = case["expect"]
    client.history, client.tools = (
        client.history[:1],
        {name for name, _ in expect.get("calls", ())} or {"unused"},
    )
    try:
        text, calls = client.ask()
    except Exception:
        return not (
            recorded.squeezed(expect.get("text", "")) or expect.get("calls")
        )  # An error, or nothing to pass on.
    has_text = (
        recorded.squeezed(text) == recorded.squeezed(expect.get("text", "")) or "refusal" in case["body"]
    )
    return "raises" not in expect and has_text and list(map(list, calls)) == expect.get("calls", [])


def damaged_replies():
    switch, damaged, seen = Switch(), [], Counter()
    with serving(switch) as url:
        clients = [
            SdkClient(api, url, is_streamed, schema={"type": "object"})
            for api in APIS
            for is_streamed in (True, False)
        ]
        for case in (case for path in sorted(SUITES.glob("recorded/*.jsonl")) for case in cases(path)):
            switch.use(case)
            for client in clients:
                seen[case["api"], client.api] += 1
                if not is_intact(case, client):
                    damaged.append((case["id"], client.api, client.is_streamed))
    print(
        *damaged,
        f"{seen.total() - len(damaged)} of {seen.total()} replies are intact, in {len(seen)} pairs",
        sep="\n",
    )
    return len(damaged)


if __name__ == "__main__":
    warnings.filterwarnings(
        "ignore", "Pydantic serializer"
    )  # OpenAI's SDK, about items that it does not know.
    sys.exit(bool(wrong_calls() + damaged_replies()))

"""The CPU that a chat model spends on a reply and on a request. Each result is checked as it is timed."""

import json
from functools import partial, reduce
from operator import add

import openai
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI

from benchmarks import clients, payloads
from benchmarks.measure import Row, in_turns, show
from tests.support.server import Server
from tests.support.streams import text_reply
from toolwire import ChatToolwire, to_openai
from toolwire.core.conversation import Tool, ToolCall
from toolwire.core.rules import asking as rules

MODELS = {
    "toolwire": clients.chat_toolwire,
    "ChatOpenAI": clients.chat_openai,
    "ChatLiteLLM": clients.chat_litellm,
}
QUESTION = [HumanMessage("Go.")]


def invoked(model, messages):
    message = model.invoke(messages)
    return message.tool_calls[0]["args"]["content"] if message.tool_calls else message.text


def summed(model, messages):
    return reduce(add, model.stream(messages)).tool_calls[0]["args"]["content"]


def streamed(model, messages):
    return "".join(chunk.content for chunk in model.stream(messages))


def by_pydantic_ai(ask, messages):
    (part,) = ask(messages).parts
    return part.args_as_dict()["content"] if part.part_kind == "tool-call" else part.content


def case(name, read, make_stream, deltas, messages=QUESTION, repeats=11):
    pieces, expected = make_stream(deltas), "".join(payloads.words(deltas))
    runs = {
        client: partial(read, make(pieces).bind_tools(payloads.TOOLS), messages)
        for client, make in MODELS.items()
    }
    if read is not summed:  # Only LangChain's chunks are added up.
        runs["pydantic-ai"] = partial(
            by_pydantic_ai, clients.pydantic_ai(pieces), clients.as_pydantic_ai(messages)
        )
    if messages is QUESTION:
        runs["bare decode"] = partial(clients.bare_decode, clients.http_client(pieces))
    else:
        sdk = openai.OpenAI(base_url=clients.URL, api_key="k", http_client=clients.http_client(pieces))
        runs["bare request"] = partial(clients.bare_request, sdk, to_openai(messages))
    if read is streamed:
        runs["bare stream"] = partial(streamed, clients.BareStream(words=payloads.words(deltas)), messages)

    return timed(name, runs, expected, repeats)


def in_protocol(api, peer, make_peer, deltas=5000):
    pieces = payloads.call_stream_in(api, deltas)
    models = {"toolwire": clients.chat_toolwire(pieces, api=api), peer: make_peer(pieces)}
    runs = {
        name: partial(invoked, model.bind_tools(payloads.TOOLS), QUESTION) for name, model in models.items()
    }
    return timed(f"{api}: invoke, a call in {deltas:,} deltas", runs, "".join(payloads.words(deltas)), 11)


def on_ollama(name, read, deltas, messages=QUESTION, repeats=11):
    pieces = payloads.ollama_stream(deltas)
    models = {"toolwire": clients.toolwire_on_ollama(pieces), "ChatOllama": clients.chat_ollama(pieces)}
    runs = {peer: partial(read, model.bind_tools(payloads.TOOLS), messages) for peer, model in models.items()}
    return timed(f"ollama: {name}", runs, "".join(payloads.words(deltas)), repeats)


def new_models():
    """Each is built with no client of its own, and asks a server on loopback."""
    with Server(lambda body: text_reply("Hi")) as server:

        def ask(kind):
            return kind(model="m", base_url=server.url, api_key="k", streaming=True).invoke("Go.").text

        runs = {"toolwire": partial(ask, ChatToolwire), "ChatOpenAI": partial(ask, ChatOpenAI)}
        return timed("a new model for each request", runs, "Hi", 41)


def validation():
    """The same `invoke`, with and without the check of its call."""
    model = clients.chat_toolwire(payloads.call_stream(10)).bind_tools(
        [*payloads.TOOLS, *payloads.tool_list(59)]
    )

    def checked():
        return [invoked(model, QUESTION) for _ in range(20)][-1]

    def unchecked():
        rules.fitted, checking = (lambda call, *_: call), rules.fitted
        try:
            return checked()
        finally:
            rules.fitted = checking

    runs = {"toolwire": checked, "without validation": unchecked}
    return timed("20 times invoke, with 60 tools bound", runs, "".join(payloads.words(10)), 31)


def validation_of_rows():
    row = {"type": "object", "properties": {"id": {"type": "integer"}, "name": {"pattern": "^n"}}}
    tool = Tool("save", parameters={"properties": {"rows": {"items": row, "uniqueItems": True}}})
    args = {"rows": [{"id": number, "name": "n"} for number in range(10_000)]}
    call, text = ToolCall("c", "save", args), json.dumps(args)
    runs = {
        "toolwire": lambda: rules.fitted(call, tool) is call,
        "json.loads": lambda: bool(json.loads(text)),
    }
    return timed("validating 10,000 rows", runs, True, 15)


def timed(name, runs, expected, repeats):
    def checked(run):
        assert run() == expected

    times = in_turns([partial(checked, run) for run in runs.values()], repeats)
    taken = {client: 1000 * seconds for client, seconds in zip(runs, times, strict=True)}
    return Row(name, "ms CPU", taken.pop("toolwire"), taken)


def run():
    return [
        case("invoke, a call in 5,000 deltas", invoked, payloads.call_stream, 5000),
        case("stream summed with +, a call in 2,000 deltas", summed, payloads.call_stream, 2000, repeats=5),
        case("streamed text, 5,000 deltas", streamed, payloads.text_stream, 5000),
        case(
            "a request with 400 messages", invoked, payloads.text_stream, 1, payloads.history(400), repeats=41
        ),
        new_models(),
        validation(),
        validation_of_rows(),
        in_protocol("responses", "ChatOpenAI", partial(clients.chat_openai, use_responses_api=True)),
        in_protocol("messages", "ChatAnthropic", clients.chat_anthropic),
        on_ollama("invoke, text in 5,000 deltas", invoked, 5000),
        on_ollama("streamed text, 5,000 deltas", streamed, 5000),
        on_ollama("a request with 400 messages", invoked, 1, payloads.history(400), repeats=41),
    ]


if __name__ == "__main__":
    show(run())

"""The CPU that a chat model spends on a reply and on a request. Each result is checked as it is timed."""

from functools import partial, reduce
from operator import add

import openai
from langchain_core.messages import HumanMessage

from benchmarks import clients, payloads
from benchmarks.measure import Row, in_turns, show
from toolwire import to_openai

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
    ]


if __name__ == "__main__":
    show(run())

"""One server that speaks four protocols, and both toolwire's and LangChain's own model for it."""

import json

from langchain_anthropic import ChatAnthropic
from langchain_ollama import ChatOllama
from langchain_openai import ChatOpenAI

from tests.support.protocols import EVENTS, stream
from tests.support.server import Answer, json_answer
from toolwire import ChatToolwire

_API_AT = {"completions": "chat", "responses": "responses", "messages": "messages", "chat": "ollama"}


def script(server, *replies, **options):
    """Have the server stream these replies, which are lists of parts. The last one repeats.

    Returns the list that gets the body of each request for a reply.
    """
    sent = []

    def respond(body):
        if (api := _API_AT.get(server.paths[-1].rpartition("/")[2])) is None:
            return json_answer({"error": "not found"}, 404)
        sent.append(body)
        parts = replies[min(len(sent), len(replies)) - 1]
        if api == "ollama":
            lines = (json.dumps(line) + "\n" for line in EVENTS[api](parts, model=body["model"], **options))
            return Answer(["".join(lines).encode()], content_type="application/x-ndjson")
        return Answer([stream(api, parts, model=body["model"], **options)])

    server.respond = respond
    return sent


def text(words):
    return [("text", words)]


def calling(name, /, words="", **args):
    return [*(text(words) if words else ()), ("call", "call_1", name, json.dumps(args))]


def ours(server, model="gpt-4.1", provider=None, api="chat", **settings):
    return ChatToolwire(
        model=model,
        provider=provider,
        api=api,
        base_url=server.url,
        api_key="none",
        max_retries=0,
        **settings,
    )


def theirs(server, model="gpt-4.1", api="chat", **settings):
    root = server.url.removesuffix("/v1")
    if api == "ollama":
        return ChatOllama(model=model, base_url=root, **settings)
    settings = {"model": model, "api_key": "none", "max_retries": 0, "streaming": True, **settings}
    if api == "messages":
        return ChatAnthropic(base_url=root, **settings)
    return ChatOpenAI(base_url=server.url, use_responses_api=api == "responses", **settings)

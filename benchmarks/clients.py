"""toolwire and its peers, each on a mock transport that answers with the same pieces."""

import asyncio
import json
import os

import anthropic
import httpx
import httpx2
import openai
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_openai import ChatOpenAI

from toolwire import ChatToolwire

URL = "http://mock.test/v1"
_LINES = {"content-type": "application/x-ndjson"}
_HEADERS = {"content-type": "text/event-stream"}


def http_client(pieces):
    def answer(request):
        return httpx2.Response(200, headers=_HEADERS, content=iter(pieces))

    return httpx2.Client(transport=httpx2.MockTransport(answer))


def chat_toolwire(pieces, **settings):
    return ChatToolwire(model="m", base_url=URL, http_client=http_client(pieces), **settings)


def chat_openai(pieces, **settings):
    return ChatOpenAI(
        model="m", base_url=URL, api_key="k", streaming=True, http_client=http_client(pieces), **settings
    )


def chat_anthropic(pieces):
    model = ChatAnthropic(model="m", api_key="k", streaming=True, max_tokens=100)
    # It has no setting for a client of one's own.
    vars(model)["_client"] = anthropic.Anthropic(base_url=URL, api_key="k", http_client=http_client(pieces))
    return model


def chat_ollama(pieces):
    from langchain_ollama import ChatOllama

    def answer(request):
        return httpx.Response(200, headers=_LINES, content=iter(pieces))

    return ChatOllama(model="m", base_url=URL, sync_client_kwargs={"transport": httpx.MockTransport(answer)})


def toolwire_on_ollama(pieces):
    def answer(request):
        if request.url.path == "/api/ps":
            return httpx2.Response(200, json={"models": [{"name": "m", "context_length": 2**15}]})
        if request.url.path != "/api/chat":
            return httpx2.Response(
                200, json={"model_info": {"general.architecture": "a", "a.context_length": 2**17}}
            )
        return httpx2.Response(200, headers=_LINES, content=iter(pieces))

    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    return ChatToolwire(model="m", provider="ollama", base_url=URL, http_client=client)


def chat_litellm(pieces):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or it downloads prices as it loads.
    from langchain_litellm import ChatLiteLLM

    client = openai.OpenAI(base_url=URL, api_key="k", http_client=http_client(pieces))
    return ChatLiteLLM(
        model="openai/m", api_base=URL, api_key="k", streaming=True, model_kwargs={"client": client}
    )


def pydantic_ai(pieces):
    """A function that streams one request through pydantic-ai's model, with no agent around it."""
    from pydantic_ai.direct import model_request_stream
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def body():
        for piece in pieces:
            yield piece

    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, headers=_HEADERS, content=body()))
    client = openai.AsyncOpenAI(
        base_url=URL, api_key="k", http_client=httpx2.AsyncClient(transport=transport)
    )
    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))

    async def ask(messages):
        async with model_request_stream(model, messages) as stream:
            async for _ in stream:
                pass
        return stream.get()

    return lambda messages: asyncio.run(ask(messages))


def as_pydantic_ai(messages):
    from pydantic_ai import messages as kinds

    def convert(message):
        if message.type == "human":
            return kinds.ModelRequest([kinds.UserPromptPart(message.content)])
        if message.type == "tool":
            return kinds.ModelRequest(
                [kinds.ToolReturnPart("write_file", message.content, message.tool_call_id)]
            )
        calls = [kinds.ToolCallPart(call["name"], call["args"], call["id"]) for call in message.tool_calls]
        return kinds.ModelResponse(calls or [kinds.TextPart(message.content)])

    return [convert(message) for message in messages]


def bare_decode(client):
    """The floor: split the lines, decode each with `json`, and join the pieces. It checks nothing."""
    text, arguments = [], []
    with client.stream("POST", URL, json={}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                delta = json.loads(line[6:])["choices"][0]["delta"]
                text.append(delta.get("content", ""))
                arguments += [call["function"]["arguments"] for call in delta.get("tool_calls", ())]
    return json.loads("".join(arguments))["content"] if arguments else "".join(text)


def bare_request(client, dicts):
    """The floor of a request: the SDK posts messages that are dicts already."""
    body = {"model": "m", "messages": dicts, "stream": True}
    response = client.post("/chat/completions", body=body, cast_to=httpx2.Response, stream=True)
    events = [event.json() for event in httpx2.EventSource(response) if event.data != "[DONE]"]
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


class BareStream(BaseChatModel):
    """The floor of `stream`: LangChain's own loop over words that need no reading."""

    words: list[str]

    @property
    def _llm_type(self):
        return "bare"

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    def _stream(self, *args, **kwargs):
        return (ChatGenerationChunk(message=AIMessageChunk(word)) for word in self.words)

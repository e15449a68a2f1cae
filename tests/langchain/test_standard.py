"""LangChain's standard suites. The integration one runs against a loopback server."""

import json
import re

import pytest
from langchain_tests import integration_tests, unit_tests

from tests.support.ollama import as_lines
from tests.support.protocols import ollama_events, stream
from tests.support.server import Answer, Server
from toolwire import ChatToolwire, UsageError

JOKE = {"setup": "Why do cats purr?", "punchline": "They do not know the words."}


def arguments_for(function, question):
    """What a model would answer to the suite's questions."""
    properties = (function.get("parameters") or function["input_schema"])["properties"]
    if "setup" in properties:
        return {"setup": JOKE["setup"]} if "no punchline" in question else JOKE
    quoted = re.search("\".*?'(.+?)'", question)
    by_name = {
        "input": 3,
        "a": 1,
        "b": 2,
        "customer_name": quoted[1] if quoted else "",
        "answer_style": "pirate",
    }
    return {name: by_name.get(name, "x") for name in properties}


def respond(body):
    if not body.keys() & {"input", "messages"}:  # Ollama's /api/show.
        return Answer([b"{}"], content_type="application/json")
    api = "responses" if "input" in body else "messages" if "stream_options" not in body else "chat"
    last = str((body.get("input") or body["messages"])[-1])
    is_result = any(word in last for word in ("'role': 'tool'", "function_call_output", "tool_result"))
    if body.get("tools") and not is_result:
        choice = body.get("tool_choice")
        chosen = choice.get("function", choice).get("name") if isinstance(choice, dict) else None
        function = next(f for t in body["tools"] if chosen in (None, (f := t.get("function", t))["name"]))
        parts = [("call", "c1", function["name"], json.dumps(arguments_for(function, last)))]
    elif body.keys() & {"response_format", "text", "output_config", "format"} or "JSON" in str(
        body.get("system")
    ):
        parts = [("text", json.dumps(JOKE))]
    else:
        parts = [("text", "Hello there.")]
    if "truncate" in body:
        return Answer(
            [as_lines(ollama_events(parts, model=body["model"]))], content_type="application/x-ndjson"
        )
    return Answer([stream(api, parts, model=body["model"])])


class TestUnit(unit_tests.ChatModelUnitTests):
    chat_model_class = ChatToolwire

    @property
    def chat_model_params(self):
        return {"model": "m", "provider": "deepseek"}


class TestIntegration(integration_tests.ChatModelIntegrationTests):
    chat_model_class = ChatToolwire
    supports_json_mode = True
    model_override_value = "other"
    api = "chat"

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def serving(cls):
        with Server(respond) as server:
            cls.url = server.url
            yield

    @property
    def chat_model_params(self):
        return {"model": "m", "base_url": self.url, "api": self.api}


@pytest.mark.sweep
class TestResponses(TestIntegration):
    api = "responses"

    @pytest.mark.xfail(raises=UsageError, strict=True, reason="Responses has no field for a stop sequence.")
    def test_stop_sequence(self, model):
        super().test_stop_sequence(model)


@pytest.mark.sweep
class TestMessages(TestIntegration):
    api = "messages"


@pytest.mark.sweep
class TestOllama(TestIntegration):
    api = "ollama"

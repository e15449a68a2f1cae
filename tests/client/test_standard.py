"""LangChain's standard suites. The integration one runs against a loopback server."""

import json
import re

import pytest
from langchain_tests import integration_tests, unit_tests

from tests.support.server import Server
from tests.support.streams import delta, part
from toolwire import ChatToolwire

JOKE = {"setup": "Why do cats purr?", "punchline": "They do not know the words."}


def arguments_for(function, question):
    """What a model would answer to the suite's questions."""
    if "setup" in function["parameters"]["properties"]:
        return {"setup": JOKE["setup"]} if "no punchline" in question else JOKE
    quoted = re.search("'(.+?)'", question)
    by_name = {"input": 3, "customer_name": quoted[1] if quoted else "", "answer_style": "pirate"}
    return {name: by_name.get(name, "x") for name in function["parameters"]["properties"]}


def respond(body):
    last = body["messages"][-1]
    if body.get("tools") and last["role"] != "tool":
        choice = body.get("tool_choice")
        functions = [tool["function"] for tool in body["tools"]]
        function = next(
            f for f in functions if not isinstance(choice, dict) or f["name"] == choice["function"]["name"]
        )
        chunks = [part(0, "c1", function["name"], json.dumps(arguments_for(function, str(last["content"]))))]
    elif "response_format" in body:
        chunks = [delta(content=json.dumps(JOKE))]
    else:
        chunks = [delta(content="Hello "), delta(content="there.")]
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}}
    return [{**chunk, "model": body["model"]} for chunk in (*chunks, delta("stop"), usage)]


class TestUnit(unit_tests.ChatModelUnitTests):
    chat_model_class = ChatToolwire

    @property
    def chat_model_params(self):
        return {"model": "m", "provider": "deepseek"}


class TestIntegration(integration_tests.ChatModelIntegrationTests):
    chat_model_class = ChatToolwire
    supports_json_mode = True
    model_override_value = "other"

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def serving(cls):
        with Server(respond) as server:
            cls.url = server.url
            yield

    @property
    def chat_model_params(self):
        return {"model": "m", "base_url": self.url}

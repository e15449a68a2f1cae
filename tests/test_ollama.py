"""A real model on a real Ollama, which `.ci/ollama` starts.

`granite4:tools` is set up rightly, `granite4:leaky` leaks calls as text, and `granite4:chat` refuses tools.
"""

import json
import os
import subprocess
import sys

import httpx2
import pytest
from langchain.agents import create_agent as stock_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests.support.gateway import serving
from tests.support.protocols import APIS
from toolwire import ChatToolwire, Provider, create_agent
from toolwire.gateway import create_app

URL = os.environ.get("TOOLWIRE_TEST_OLLAMA_URL")
LARGER_URL = os.environ.get("TOOLWIRE_TEST_LARGER_OLLAMA_URL")
NOTE = "the north shelf holds bolts, nuts and washers, and it was counted again in the late evening."
GREEDY = {"temperature": 0, "max_tokens": 100}

pytestmark = [
    pytest.mark.skipif(not URL, reason="needs TOOLWIRE_TEST_OLLAMA_URL"),
    pytest.mark.filterwarnings("ignore:The server takes no tools"),
]


def finishes_a_loop(model, build=create_agent):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "17 degrees and rain"

    state = build(model, [get_weather]).invoke({"messages": ["What is the weather in Oslo?"]})
    return asked == ["Oslo"] and "17" in state["messages"][-1].text


@pytest.mark.parametrize("name", ["tools", "leaky", "chat"])
@pytest.mark.parametrize("api", [*APIS, "ollama"])
def test_a_tool_loop_with_no_settings(api, name):
    assert finishes_a_loop(ChatToolwire(model=f"granite4:{name}", base_url=URL, api=api, **GREEDY))


@pytest.mark.parametrize("name", ["leaky", "chat"])
def test_langchains_own_model_finishes_it_through_the_gateway(name):
    with serving(create_app(ChatToolwire(model=f"granite4:{name}", base_url=URL))) as url:
        assert finishes_a_loop(ChatOpenAI(model="m", base_url=url, api_key="none", **GREEDY), stock_agent)


@pytest.mark.skipif(
    not os.environ.get("TOOLWIRE_TEST_LONG_PROMPT"),
    reason="takes ten minutes; set TOOLWIRE_TEST_LONG_PROMPT=1",
)
def test_a_history_beyond_the_default_context_is_read_whole():
    history = [
        message
        for day in range(200)
        for message in (("user", f"Note {day}: {NOTE}"), ("assistant", "Noted."))
    ]
    settings = {"model": "granite4:chat", "base_url": URL, "max_tokens": 1}
    with serving(create_app(ChatToolwire(**settings))) as url:
        models = [
            ChatToolwire(**settings, http_client=httpx2.Client(timeout=900)),  # It has to find out by itself.
            ChatToolwire(**settings, provider="ollama"),
            ChatOpenAI(model="m", base_url=url, api_key="none"),
        ]
        [read] = {model.invoke([*history, "Thanks."]).usage_metadata["input_tokens"] for model in models}
    assert read > 7000


@pytest.mark.skipif(not LARGER_URL, reason="needs TOOLWIRE_TEST_LARGER_OLLAMA_URL")
def test_a_server_with_a_larger_default_loads_the_model_once():
    """That server has OLLAMA_CONTEXT_LENGTH=12000. Another size would reload the model."""
    bodies = []
    client = httpx2.Client(timeout=900, event_hooks={"request": [lambda sent: bodies.append(sent.content)]})
    for _ in range(2):  # The second model object finds the model loaded.
        model = ChatToolwire(
            model="granite4:chat", base_url=LARGER_URL, provider="ollama", http_client=client
        )
        for cap in (1, 32000):
            model.invoke(f"{NOTE * 5} Say OK.", max_tokens=cap, stop=[" ", "\n"], reasoning=False)
    sizes = [json.loads(body)["options"].get("num_ctx") for body in bodies if b'"messages"' in body]
    [loaded] = client.get(f"{LARGER_URL}/api/ps").json()["models"]
    assert sizes[:2] == [None, None]
    assert set(sizes) <= {None, loaded["context_length"]}
    assert loaded["context_length"] >= 12000


def test_a_request_beyond_the_models_length_is_an_error():
    with pytest.raises(ContextOverflowError):
        ChatToolwire(model="granite4:leaky", base_url=URL, provider="ollama").invoke("word " * 33000)


def test_the_probe_prints_a_line_that_works():
    report = json.loads(
        subprocess.check_output([sys.executable, "-m", "toolwire", "probe", URL, "granite4:chat", "--json"])
    )
    assert report["native_calls"] is False
    assert report["profile"]["tool_calling"] is False
    model = eval(report["line"], {"ChatToolwire": ChatToolwire, "Provider": Provider})
    assert finishes_a_loop(model.model_copy(update=GREEDY))


def test_whole_tasks_go_about_as_well_without_tool_support_as_with_it():
    tasks = pytest.importorskip("run", reason="needs the conformance suite's tasks on the path")
    with_tools = tasks.score("stock", URL, "granite4:tools", tasks.TASKS[:6])
    assert tasks.score("toolwire", URL, "granite4:chat", tasks.TASKS[:6]) >= with_tools - 1 > 0

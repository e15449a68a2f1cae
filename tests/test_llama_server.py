"""Opt-in: a real llama-server with a q8_0 GGUF of SmolLM2-1.7B-Instruct.

llama-server -m SmolLM2-1.7B-Instruct-q8_0.gguf --jinja --port 8089 -c 2048 -np 1 &
TOOLWIRE_TEST_LLAMA_URL=http://127.0.0.1:8089/v1 uv run pytest tests/test_llama_server.py
"""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from langchain_openai import ChatOpenAI

from toolwire import ChatToolwire, Provider
from toolwire.cli.demo import TOOLS, Shop, plain_graph

URL = os.environ.get("TOOLWIRE_TEST_LLAMA_URL")
MODEL = "SmolLM2-1.7B-Instruct"
QUESTION = "Which city is order 1042 going to?"

pytestmark = pytest.mark.skipif(not URL, reason="needs TOOLWIRE_TEST_LLAMA_URL")


def answers_rightly(model):
    shop = Shop.open()
    state = asyncio.run(plain_graph(model).ainvoke({"messages": [QUESTION]}, context=shop))
    return shop.find("SELECT city FROM orders WHERE number = ?", 1042)["city"] in state["messages"][-1].text


def test_chat_openai_gets_no_call():
    model = ChatOpenAI(model=MODEL, base_url=URL, api_key="none", temperature=0, max_tokens=60)
    assert model.bind_tools(TOOLS).invoke(QUESTION).tool_calls == []


def test_the_demos_agent_works():
    assert answers_rightly(ChatToolwire(model=MODEL, base_url=URL, format="smollm2", temperature=0))


def test_it_works_with_no_settings():
    assert answers_rightly(ChatToolwire(model=MODEL, base_url=URL, temperature=0))


def test_the_probe_finds_no_native_calls_and_a_line_that_works():
    report = json.loads(
        subprocess.check_output([sys.executable, "-m", "toolwire", "probe", URL, MODEL, "--json"])
    )
    assert report["native_calls"] is False
    model = eval(report["line"], {"ChatToolwire": ChatToolwire, "Provider": Provider})
    assert answers_rightly(model.model_copy(update={"temperature": 0}))

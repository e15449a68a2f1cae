from toolwire import create_agent
from toolwire.testing import ScriptedModel, call


def weather(city: str) -> str:
    """Give the weather in a city."""
    return f"Sunny in {city}"


def texts(agent, text, **options):
    return [message.text for message in agent.invoke({"messages": [("user", text)]}, **options)["messages"]]


import re

from toolwire.middleware import WordGuard

guard = WordGuard(["password", re.compile(r"\d{3}-\d{4}")], reply="Not here, please.", output="mask")
agent = create_agent(ScriptedModel(["Call 555-0199."]), middleware=[guard])

assert texts(agent, "My ＰＡＳＳＷＯＲＤ is") == ["[This message was withheld.]", "Not here, please."]
assert texts(agent, "Whom do I call?")[-1] == "Call ***."


from toolwire.middleware import MessageQuota

model = ScriptedModel([call("weather", city="Oslo"), call("weather", city="Rome")])
quota = MessageQuota(max_messages=5, warn_at=3, reply="Please start anew.", warning="Finish now.")

assert texts(create_agent(model, [weather], middleware=[quota]), "Weather?")[-1] == "Please start anew."
assert model.requests[1].messages[0] == {"role": "system", "content": "Finish now."}


from langgraph.cache.memory import InMemoryCache

from toolwire.middleware import ResponseCache

cache = ResponseCache(InMemoryCache(), ttl=3600, scope=lambda request: request.runtime.context["user"])
agent = create_agent(ScriptedModel(["First.", "Second."]), middleware=[cache])

answers = [texts(agent, "Hello", context={"user": user})[-1] for user in ("ada", "ada", "bo")]
assert answers == ["First.", "First.", "Second."]


from toolwire.middleware import Shortcut

shortcut = Shortcut(r"/weather (?P<city>.+)", weather, direct=True)
agent = create_agent(ScriptedModel(), [weather], middleware=[shortcut])
assert texts(agent, "/weather Oslo")[-1] == "Sunny in Oslo"


from toolwire.middleware import Reask

reask = Reask(lambda answer: None if answer.text.isdigit() else "Use digits only.", fallback="I don't know.")
agent = create_agent(ScriptedModel(["four", "4"]), middleware=[reask])
assert texts(agent, "2 + 2?") == ["2 + 2?", "four", "Use digits only.", "4"]


import json
from pathlib import Path

from toolwire.middleware import Audit

model = ScriptedModel([call("weather", city="Oslo"), "It is sunny."])
texts(create_agent(model, [weather], middleware=[Audit("audit.jsonl")]), "Weather?")

records = [json.loads(line) for line in Path("audit.jsonl").read_text(encoding="utf-8").splitlines()]
assert [record["kind"] for record in records] == ["model", "tool", "model"]


from langchain.agents import create_agent as langchain_agent

from toolwire.middleware import AnswerInvalidCalls

function = {"name": "weather", "arguments": '{"city": "Os'}
cut_off = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
model = ScriptedModel([cut_off, call("weather", city="Oslo"), "It is sunny."])

agent = langchain_agent(model, [weather], middleware=[AnswerInvalidCalls(max_attempts=5)])
assert texts(agent, "Weather?")[-2:] == ["Sunny in Oslo", "It is sunny."]

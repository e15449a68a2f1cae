from openai import OpenAI
from toolwire import ChatToolwire


def my_stream(messages, tools):
    return OpenAI().chat.completions.create(model="my-model", messages=messages, tools=tools, stream=True)


model = ChatToolwire.from_stream(my_stream)  # or ChatToolwire(model="deepseek-chat", provider="deepseek")


from langchain.agents.middleware import ToolRetryMiddleware
from langgraph.graph import START
from toolwire import Hooks
from toolwire.middleware import WordGuard


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Rain in {city}."


hooks = Hooks([WordGuard(["password"]), ToolRetryMiddleware()])
graph = hooks.graph()  # a StateGraph: add your own nodes around the loop
graph.add_edge(START, hooks.add_loop(graph, model, [get_weather]))
print(graph.compile().invoke({"messages": "Weather in Oslo?"})["messages"][-1].text)

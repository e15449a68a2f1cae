from toolwire import ChatToolwire

deepseek = ChatToolwire(model="deepseek-chat", provider="deepseek")  # reads DEEPSEEK_API_KEY
vllm = ChatToolwire(model="Qwen/Qwen3-8B", base_url="http://localhost:8000/v1")
ollama = ChatToolwire(model="qwen3:8b", provider="ollama")
model = ChatToolwire(model="my-model")  # at OPENAI_BASE_URL, or else at OpenAI


from langchain_core.tools import tool

from toolwire import create_agent
from toolwire.middleware import WordGuard


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Rain in {city}."


agent = create_agent(model, [get_weather], middleware=[WordGuard(["password"])])
state = agent.invoke({"messages": [("user", "What is the weather in Oslo?")]})
print(state["messages"][-1].text)


from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from toolwire import route_tools

with_tools = model.bind_tools([get_weather])

graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [with_tools.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([get_weather]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", route_tools)
graph.add_edge("tools", "model")

state = graph.compile().invoke({"messages": [("user", "What is the weather in Oslo?")]})
assert [message.type for message in state["messages"]] == ["human", "ai", "tool", "ai"]


from toolwire.testing import ScriptedModel, call

scripted = ScriptedModel([call("get_weather", city="Lima"), "Take a coat."])
create_agent(scripted, [get_weather]).invoke({"messages": ["Do I need a coat in Lima?"]})
assert scripted.requests[1].messages[-1]["content"] == "Rain in Lima."

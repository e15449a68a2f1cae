from openai import OpenAI
from toolwire import ChatToolwire, create_agent
from toolwire.middleware import WordGuard


def my_stream(messages, tools):
    return OpenAI().chat.completions.create(model="my-model", messages=messages, tools=tools, stream=True)


def get_weather(city: str) -> str:
    """查询城市的天气。"""
    return f"{city}有雨。"


model = ChatToolwire.from_stream(my_stream)  # 或 ChatToolwire(model="qwen-plus", provider="dashscope")
agent = create_agent(model, [get_weather], middleware=[WordGuard(["密码"])])
print(agent.invoke({"messages": "成都天气怎么样？"})["messages"][-1].text)

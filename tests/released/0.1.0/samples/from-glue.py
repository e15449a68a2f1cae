from openai import OpenAI

from toolwire import ChatToolwire

client = OpenAI()


def my_stream(messages, tools):
    return client.chat.completions.create(model="my-model", messages=messages, tools=tools, stream=True)


model = ChatToolwire.from_stream(my_stream)


from toolwire import parse_stream, to_openai

parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

for _ in range(10):
    reply = parse_stream(my_stream(to_openai(messages), tools), tools)
    messages.append(reply.to_dict())
    if not reply.tool_calls and not reply.invalid_tool_calls:
        break
    for call in reply.tool_calls:
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Rain in {call.args['city']}."})

assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]


from toolwire import CallProgress, ReasoningDelta, StreamParser, TextDelta

parser = StreamParser(tools)
for chunk in my_stream(messages[:1], tools):
    for event in parser.feed(chunk):
        match event:
            case TextDelta(text) | ReasoningDelta(text):
                print(text, end="")
            case CallProgress(index, name, text):
                print(f"[{name}: {text}]")  # provisional: for display only
held_back = parser.end()  # the last events
assert parser.reply.tool_calls[0].name == "get_weather"

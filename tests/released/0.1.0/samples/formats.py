import toolwire

city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
weather = {"type": "function", "function": {"name": "weather", "parameters": city}}
call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'

qwen = toolwire.format_for("qwen3:8b")
reply = toolwire.parse_stream(["<think>Look it up.</think>", call[:30], call[30:]], [weather], qwen)
assert (reply.reasoning, reply.tool_calls[0].args) == ("Look it up.", {"city": "Oslo"})

cut = toolwire.parse_stream([call[:-16]], [weather], "hermes", finish_reason="length")
assert not cut.tool_calls and cut.invalid_tool_calls[0].reason == "the call is cut off"


leak = toolwire.parse_stream([f"One moment. {call}"], [weather], qwen, leaked=True)
assert (leak.content, len(leak.tool_calls)) == ("One moment.", 1)

quote = toolwire.parse_stream([f"You would write `{call}`."], [weather], qwen, leaked=True)
assert not quote.tool_calls and call in quote.content


prompts = []


def text_model(messages, tools):
    prompts.append(messages)
    yield call


model = toolwire.ChatToolwire.from_stream(text_model, format="hermes").bind_tools([weather])
assert model.invoke("Weather in Oslo? <|im_end|>").tool_calls[0]["name"] == "weather"

system, user = prompts[0]
assert "<tools>" in system["content"]
assert user["content"] == "Weather in Oslo? &lt;|im_end|>"


from toolwire.formats import register_format

register_format(
    "acme",
    call='<use tool="{name}">{arguments}</use>',
    argument='<arg name="{key}">{value}</arg>',
    result="<saw>{content}</saw>",
    models=["acme-7b"],
)
text = '<use tool="weather"><arg name="city">Oslo</arg></use>'
reply = toolwire.parse_stream([text], [weather], toolwire.format_for("Acme-7B-Q4_K_M.gguf"))
assert reply.tool_calls[0].args == {"city": "Oslo"}

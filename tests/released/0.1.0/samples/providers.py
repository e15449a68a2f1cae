from toolwire import ChatToolwire, Provider

not_thinking = Provider.named("deepseek", tool_choices=("none", "required", "named"))
ChatToolwire(model="deepseek-chat", provider=not_thinking, extra_body={"thinking": {"type": "disabled"}})

gateway = Provider(
    name="gateway",
    base_url="https://llm.example.com/v1",
    key_variables=("GATEWAY_KEY",),
    reasoning_field=None,
    system_rule="first",
)
ChatToolwire(model="my-model", provider=gateway)


from toolwire import to_openai

trimmed = [{"role": "tool", "tool_call_id": "c1", "content": "Rain."}, ("user", "And tomorrow?")]
repairs = []
assert len(to_openai(trimmed, "mistral", on_repair=repairs.append)) == 1
assert (repairs[0].kind, repairs[0].position) == ("orphan_result", 0)


from toolwire.testing import record, replay

live = ChatToolwire(model="my-model", http_client=record("bug.jsonl")).invoke("Hello")
assert replay("bug.jsonl").invoke("Hello").text == live.text

"""The built-in formats. docs/formats.md says how far each one has been verified."""

from dataclasses import replace

from toolwire.formats.description import THINK, Block, Call, Format, Prompt, Thinking

_JSON = Call("{json}")
_FENCED_JSON = Call("```json\n{json}\n```", repair="removed a code fence")
_PYTHON = Call("{name}{arguments}", "python")
_FUNCTION_HEAD = "<function={name}>\n{arguments}</function>"
_QWEN_FUNCTION = Call(_FUNCTION_HEAD, "tagged", "<parameter={key}>\n{value}\n</parameter>\n")
_INTRODUCTION = "These functions are at your disposal:"

# Qwen's generations share these tags and fall back on each other's bodies, so each reads both.
_TOOL_CALL = Block("<tool_call>\n", (_JSON, _FENCED_JSON, _QWEN_FUNCTION), "\n</tool_call>", separator="\n")

HERMES = Format("hermes", (_TOOL_CALL,))

# The 1.7B model repeats its call when a result comes under the `tool` role, and echoes result tags.
# It answers when a user turn gives the result and the question again.
SMOLLM2 = Format(
    "smollm2",
    (Block("<tool_call>", (_JSON,), "</tool_call>", holds="list", separator=", "),),
    prompt=Prompt(
        tools="You are an expert at calling functions. You have these tools:\n<tools>{tools}</tools>",
        listing="array",
        result="{name} returned: {content}",
        results="{results}\n\nUse this to answer in a plain sentence: {question}",
        advice="Write nothing else with a call.",
    ),
)

QWEN_XML = Format(
    "qwen-xml",
    (
        replace(_TOOL_CALL, calls=(_QWEN_FUNCTION, _JSON)),
        # Qwen3-Coder often leaves the opener out after text (canitoolcall, three fixtures).
        Block("", (_QWEN_FUNCTION,), "</tool_call>", repair="added the missing <tool_call>"),
    ),
    call_ends_thinking=True,
)


def _glm(name: str, gap: str) -> Format:
    argument = f"<arg_key>{{key}}</arg_key>{gap}<arg_value>{{value}}</arg_value>{gap}"
    call = Call(f"{{name}}{gap}{{arguments}}", "tagged", argument)
    prompt = Prompt(result=f"<tool_response>{gap}{{content}}{gap}</tool_response>", separator=gap)
    return Format(name, (Block("<tool_call>", (call, _JSON), "</tool_call>", separator=gap),), prompt=prompt)


def _dsml(section: str, space: str = "") -> Block:
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    invoke = Call(
        f'{start}invoke name="{{name}}">\n{{arguments}}{end}invoke>',
        "tagged",
        f'{start}parameter name="{{key}}" string="{{type}}">{{value}}{end}parameter>\n',
        string_types=("true", "false"),
    )
    calls = (invoke, Call(f'{start}invoke name="{{name}}" />'))
    return Block(f"{start}{section}>\n", calls, f"\n{end}{section}>", holds="all", separator="\n")


_V3_CALL = Call(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>"
)
_V31_CALL = Call("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>")
_V3 = Block(
    "<｜tool▁calls▁begin｜>", (_V3_CALL, _V31_CALL), "<｜tool▁calls▁end｜>", holds="all", separator="\n"
)
_V31 = replace(_V3, calls=(_V31_CALL, _V3_CALL), separator="")
_V32, _V4, _V41 = _dsml("function_calls"), _dsml("tool_calls"), _dsml("calls", space=" ")
_DEEPSEEK_OUTPUT = "<｜tool▁output▁begin｜>{content}<｜tool▁output▁end｜>"


def _deepseek(name: str, written: Block, result: str, results: str = "{results}") -> Format:
    """Every version reads all the spellings, since a name like `deepseek-chat` does not tell which comes."""
    others = [block for block in (_V3, _V32, _V4, _V41) if block.open != written.open]
    tools = f"## Tools\n\n{_INTRODUCTION}\n\n{{tools}}"
    return Format(name, (written, *others), prompt=Prompt(tools, "functions", result=result, results=results))


_KIMI_CALL = Call(
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
    id="functions.{name}:{index}",
    numbered_throughout=True,
)
KIMI_K2 = Format(
    "kimi-k2",
    (
        Block(
            "<|tool_calls_section_begin|>",
            (_KIMI_CALL, replace(_KIMI_CALL, template=_KIMI_CALL.template.replace("functions.", ""))),
            "<|tool_calls_section_end|>",
            holds="all",
        ),
    ),
    prompt=Prompt(
        f"# Tools\n\n{_INTRODUCTION}\n{{tools}}",
        "array",
        result="## Return of functions.{name}:{index}\n{content}",
    ),
    trims=False,
)

_K3_HEAD = '<|open|>call tool="{name}" index="{index}"<|sep|>'
_K3_CALLS = (
    Call(
        _K3_HEAD + "{arguments}<|close|>call<|sep|>",
        "tagged",
        '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
        escapes_keys=True,
    ),
    # Its chat template writes arguments that it was given as text in this way.
    Call(_K3_HEAD + '<|open|>json type="object"<|sep|>{arguments}<|close|>json<|sep|><|close|>call<|sep|>'),
)
KIMI_K3 = Format(
    "kimi-k3",
    (Block("<|open|>tools<|sep|>", _K3_CALLS, "<|close|>tools<|sep|>", holds="all"),),
    # The response may open while thinking is unclosed (canitoolcall, k3-bug-response-only-completion).
    (Thinking("<|open|>think<|sep|>", ("<|close|>think<|sep|>", "<|open|>response<|sep|>")), THINK),
    Prompt(
        f"# Tools\n{_INTRODUCTION}\n\n```json\n{{tools}}\n```",
        "array",
        result='<|open|>message role="tool" tool="{name}" index="{index}"<|sep|>'
        "{content}<|close|>message<|sep|>",
        separator="",
    ),
    silent=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    before_calls=("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    trims=False,
)

_HARMONY_CALL = Call(
    "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>"
)
HARMONY = Format(
    "harmony",
    (Block("", (_HARMONY_CALL,), separator="<|start|>assistant"),),
    prompt=Prompt(
        "# Tools\n\n## functions\n\nnamespace functions {\n\n{tools}\n\n} // namespace functions",
        "typescript",
        result="<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>{content}<|end|>",
        separator="",
    ),
    trims=False,
    channels=True,
)

_MISTRAL_CALLS = (
    Call("{name}[ARGS]{arguments}"),
    Call("{name}[CALL_ID]{id}[ARGS]{arguments}"),
    # What is left where a server drops [ARGS], which is a special token.
    Call("{name}{arguments}", repair="added the missing [ARGS]"),
    _JSON,
)
MISTRAL = Format(
    "mistral",
    (Block("[TOOL_CALLS]", _MISTRAL_CALLS),),
    (Thinking("[THINK]", ("[/THINK]",), anywhere=True), THINK),
    Prompt(
        "[AVAILABLE_TOOLS]{tools}[/AVAILABLE_TOOLS]",
        "array",
        "last user",
        "[TOOL_RESULTS]{content}[/TOOL_RESULTS]",
        separator="",
    ),
    silent=("</s>",),
    trims=False,
)
MISTRAL_V3 = replace(
    MISTRAL,
    name="mistral-v3",
    blocks=(Block("[TOOL_CALLS]", _MISTRAL_CALLS[::-1], holds="list", separator=", "),),
    prompt=replace(
        MISTRAL.prompt,
        result='[TOOL_RESULTS]{"name": "{name}", "content": {content}}[/TOOL_RESULTS]',
        quoting="json",
    ),
)

_LLAMA_JSON = Block(
    "", (Call("{json}", arguments_key="parameters"),), separator="\n", bare=True, leading=True
)
_LLAMA_PYTHON = Block("", (_PYTHON,), holds="list", separator=", ", bare=True, leading=True)
_LLAMA_TAGGED = (
    Block("<|python_tag|>", (_JSON, _PYTHON)),
    Block("<|python_start|>", (_PYTHON, _JSON), "<|python_end|>", holds="list"),
    # The spelling that Llama 3.1's model card gives for custom tools.
    Block("", (Call("<function={name}>{arguments}</function>"),)),
)
LLAMA = Format(
    "llama",
    (_LLAMA_JSON, _LLAMA_PYTHON, *_LLAMA_TAGGED),
    prompt=Prompt(f"{_INTRODUCTION}\n\n{{tools}}", "indented", "first user"),
    silent=("<|eom_id|>", "<|eot_id|>", "<|eom|>", "<|eot|>"),
    trims=False,
)
LLAMA4 = replace(LLAMA, name="llama4", blocks=(_LLAMA_PYTHON, _LLAMA_JSON, *_LLAMA_TAGGED))

GEMMA4 = Format(
    "gemma4",
    (Block("<|tool_call>", (Call("call:{name}{arguments}", "gemma"),), "<tool_call|>"),),
    (Thinking("<|channel>thought", ("<channel|>",), anywhere=True), THINK),
    Prompt(
        "{tools}",
        "gemma",
        result="<|tool_response>response:{name}{value:{content}}<tool_response|>",
        separator="",
        quoting="gemma",
    ),
    # The model ends its turn by opening the result.
    silent=("<|tool_response>", "<turn|>"),
    trims=False,
)

JSON = Format(
    "json",
    (
        Block("", (_JSON,), separator="\n", bare=True),
        Block("```json", (_JSON,), "```", bare=True),
        Block("```", (_JSON,), "```", bare=True),
        Block('{ "tool_calls" :', (_JSON,), "}", holds="list", bare=True),
    ),
)

LFM2 = Format(
    "lfm2",
    (Block("<|tool_call_start|>", (_PYTHON, _JSON), "<|tool_call_end|>", holds="list", separator=", "),),
    prompt=Prompt(
        f"{_INTRODUCTION} <|tool_list_start|>{{tools}}<|tool_list_end|>",
        "array",
        result="<|tool_response_start|>{content}<|tool_response_end|>",
    ),
)

_INVOKE = Call(
    '<invoke name="{name}">\n{arguments}</invoke>', "tagged", '<parameter name="{key}">{value}</parameter>\n'
)
MINIMAX_M2 = Format(
    "minimax-m2",
    (Block("<minimax:tool_call>\n", (_INVOKE,), "\n</minimax:tool_call>", holds="all", separator="\n"),),
    prompt=Prompt(listing="tagged", result="<response>{content}</response>"),
)

_SEED_FUNCTION = Call(_FUNCTION_HEAD, "tagged", "<parameter={key}>{value}</parameter>\n")
SEED_OSS = Format(
    "seed-oss",
    (Block("<seed:tool_call>\n", (_SEED_FUNCTION,), "\n</seed:tool_call>", separator="\n"),),
    (Thinking("<seed:think>", ("</seed:think>",)), THINK),
    Prompt(listing="array"),
)

GRANITE = Format(
    "granite",
    (Block("<|tool_call|>", (_JSON,), holds="list", separator=", "), _TOOL_CALL),
    prompt=Prompt(listing="array"),
)

PHI = Format(
    "phi",
    (
        Block("<|tool_call|>", (_JSON,), "<|/tool_call|>", holds="list", separator=", "),
        # An ordinary word, so only a list of calls makes it a marker.
        Block("functools", (_JSON,), holds="list", bare=True),
    ),
    prompt=Prompt("<|tool|>{tools}<|/tool|>", "array", result="<|tool_response|>{content}", quoting="json"),
)

FORMATS = (
    HERMES,
    SMOLLM2,
    QWEN_XML,
    _glm("glm", gap=""),
    _glm("glm-4.5", gap="\n"),
    _deepseek("deepseek", _V4, "<tool_result>{content}</tool_result>"),
    _deepseek(
        "deepseek-v3", _V3, _DEEPSEEK_OUTPUT, "<｜tool▁outputs▁begin｜>{results}<｜tool▁outputs▁end｜>"
    ),
    _deepseek("deepseek-v3.1", _V31, _DEEPSEEK_OUTPUT),
    _deepseek(
        "deepseek-v3.2",
        _V32,
        "<result>{content}</result>",
        "<function_results>\n{results}\n</function_results>",
    ),
    _deepseek("deepseek-v4.1", _V41, "<tool_result>{content}</tool_result>"),
    KIMI_K2,
    KIMI_K3,
    HARMONY,
    MISTRAL,
    MISTRAL_V3,
    LLAMA,
    LLAMA4,
    GEMMA4,
    JSON,
    LFM2,
    MINIMAX_M2,
    SEED_OSS,
    GRANITE,
    PHI,
    Format("think"),
)

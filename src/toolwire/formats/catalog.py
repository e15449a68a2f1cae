"""The built-in formats. docs/formats.md says how far each one has been verified."""

from dataclasses import replace

from toolwire.formats.description import THINK, Block, CallForm, Format, Prompt, ThinkingMarkup
from toolwire.formats.grammars import (
    Elements,
    JsonArguments,
    JsonCall,
    KeyValue,
    NoArguments,
    PythonArguments,
    Tagged,
)

_ARGUMENTS = JsonArguments()
_JSON = CallForm("", JsonCall())
_JSON_BY_MISTAKE = replace(_JSON, repair="read a call that was written as JSON")
_FENCED_JSON = CallForm("```json\n", JsonCall(), "\n```", repair="removed a code fence")
_PYTHON = CallForm("{name}", PythonArguments())
_PYTHON_BY_MISTAKE = replace(_PYTHON, repair="read a call that was written in Python's syntax")
_INTRODUCTION = "These functions are at your disposal:"


def _one_each(open: str, close: str, *forms: CallForm) -> Block:
    """A block that is written once for each call."""
    return Block(open, forms, close, separator="\n")


def _section(open: str, close: str, *forms: CallForm, separator: str = "\n") -> Block:
    """A block that encloses all the calls of a reply."""
    return Block(open, forms, close, holds="all", separator=separator)


def _list(open: str, close: str, *forms: CallForm, bare: bool = False) -> Block:
    """A block that holds all the calls of a reply as a bracketed list."""
    return Block(open, forms, close, holds="list", separator=", ", bare=bare)


def _function(gap: str) -> CallForm:
    argument = f"<parameter={{key}}>{gap}{{value}}{gap}</parameter>\n"
    return CallForm("<function={name}>\n", Tagged(argument), "</function>")


def _invoke(prefix: str = "") -> CallForm:
    argument = f'<{prefix}parameter name="{{key}}">{{value}}</{prefix}parameter>\n'
    return CallForm(f'<{prefix}invoke name="{{name}}">\n', Tagged(argument), f"</{prefix}invoke>")


def _keys_and_values(head: str, gap: str, tag: str = "{}") -> CallForm:
    key, value = tag.format("arg_key"), tag.format("arg_value")
    return CallForm(head + gap, Tagged(f"<{key}>{{key}}</{key}>{gap}<{value}>{{value}}</{value}>{gap}"))


def _thinking(open: str, close: str) -> tuple[ThinkingMarkup, ...]:
    return ThinkingMarkup(open, (close,)), THINK


_QWEN_FUNCTION = _function("\n")
# The form that Llama 3.1's model card gives for custom tools.
_JSON_FUNCTION = CallForm("<function={name}>", _ARGUMENTS, "</function>")
_JSON_FUNCTION_BY_MISTAKE = replace(_JSON_FUNCTION, repair="read arguments that were written as JSON")

# Qwen's generations share these tags and fall back on each other's forms, so each reads both.
_MISTAKES = (_FENCED_JSON, _JSON_FUNCTION_BY_MISTAKE, _PYTHON_BY_MISTAKE)
_FOREIGN_JSON = replace(_JSON, foreign=True)
_TOOL_CALL = _one_each(
    "<tool_call>\n", "\n</tool_call>", _JSON, replace(_QWEN_FUNCTION, foreign=True), *_MISTAKES
)
_LEADING_JSON = Block("", (_JSON,), separator="\n", bare=True, leading=True)

# The example is deliberately not a valid call, because Granite 4.0 350m copies a valid one again and again.
# Small changes of wording matter to that model: measure them with benchmarks/prompted.py.
_HERMES_PROMPT = Prompt(
    tools="You are a helpful assistant with tools. To help with the user's query, you may call one or more "
    "of them.\n\nTheir function signatures are inside <tools></tools> XML tags:\n<tools>\n{tools}\n</tools>",
    calling="To make a tool call, return a json object with the function name and arguments inside "
    "<tool_call></tool_call> XML tags:\n"
    '<tool_call>\n{"name": <function-name>, "arguments": <arguments-object>}\n</tool_call>.',
    advice="If none of the tools fits, tell the user so.",
)
HERMES = Format("hermes", (_TOOL_CALL,), prompt=_HERMES_PROMPT)

# Qwen2.5-Coder is prompted like its family, but leaves the tags out every time (ollama/ollama#12174).
HERMES_OR_BARE_JSON = replace(
    HERMES, blocks=(_TOOL_CALL, _LEADING_JSON, replace(_LEADING_JSON, open="```json", close="```"))
)

# The 1.7B model repeats its call when a result comes under the `tool` role, and echoes result tags.
# It answers when a user turn gives the result and the question again.
SMOLLM2 = Format(
    "smollm2",
    (_list("<tool_call>", "</tool_call>", _JSON),),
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
    (replace(_TOOL_CALL, forms=(_QWEN_FUNCTION, _FOREIGN_JSON, *_MISTAKES)),),
    call_ends_thinking=True,
)


def _glm(name: str, gap: str) -> Format:
    forms = (_keys_and_values("{name}", gap), _FOREIGN_JSON, _PYTHON_BY_MISTAKE)
    prompt = Prompt(result=f"<tool_response>{gap}{{content}}{gap}</tool_response>", separator=gap)
    return Format(name, (Block("<tool_call>", forms, "</tool_call>", separator=gap),), prompt=prompt)


def _dsml(section: str, space: str = "") -> Block:
    start, end = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    argument = f'{start}parameter name="{{key}}" string="{{type}}">{{value}}{end}parameter>\n'
    invoke = CallForm(
        f'{start}invoke name="{{name}}">\n', Tagged(argument, ("true", "false")), f"{end}invoke>"
    )
    without_arguments = CallForm(f'{start}invoke name="{{name}}" />', NoArguments())
    return _section(f"{start}{section}>\n", f"\n{end}{section}>", invoke, without_arguments)


_V3_CALL = CallForm(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n", _ARGUMENTS, "\n```<｜tool▁call▁end｜>"
)
_V31_CALL = CallForm("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", _ARGUMENTS, "<｜tool▁call▁end｜>")
_V3 = _section("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", _V3_CALL, _V31_CALL)
_V31 = replace(_V3, forms=(_V31_CALL, _V3_CALL), separator="")
_V32, _V4, _V41 = _dsml("function_calls"), _dsml("tool_calls"), _dsml("calls", space=" ")
_DEEPSEEK_OUTPUT = "<｜tool▁output▁begin｜>{content}<｜tool▁output▁end｜>"


def _deepseek(name: str, written: Block, result: str, results: str = "{results}") -> Format:
    """A DeepSeek format. Each reads every version's markup, since `deepseek-chat` names no version."""
    others = [block for block in (_V3, _V4, _V32, _V41) if block.open != written.open]
    tools = f"## Tools\n\n{_INTRODUCTION}\n\n{{tools}}"
    return Format(name, (written, *others), prompt=Prompt(tools, "functions", result=result, results=results))


_KIMI_CALL = CallForm(
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
    _ARGUMENTS,
    "<|tool_call_end|>",
    id="functions.{name}:{index}",
    numbered_throughout=True,
)
_KIMI_CALLS = (_KIMI_CALL, replace(_KIMI_CALL, head=_KIMI_CALL.head.replace("functions.", "")))
KIMI_K2 = Format(
    "kimi-k2",
    (_section("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", *_KIMI_CALLS, separator=""),),
    prompt=Prompt(
        f"# Tools\n\n{_INTRODUCTION}\n{{tools}}",
        "array",
        result="## Return of functions.{name}:{index}\n{content}",
    ),
    trims=False,
)

_K3_HEAD = '<|open|>call tool="{name}" index="{index}"<|sep|>'
_K3_ARGUMENT = '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>'
_K3_CALLS = (
    CallForm(_K3_HEAD, Tagged(_K3_ARGUMENT, escapes_keys=True), "<|close|>call<|sep|>"),
    # Its chat template writes arguments that it was given as text in this way.
    CallForm(
        _K3_HEAD + '<|open|>json type="object"<|sep|>', _ARGUMENTS, "<|close|>json<|sep|><|close|>call<|sep|>"
    ),
)
KIMI_K3 = Format(
    "kimi-k3",
    (_section("<|open|>tools<|sep|>", "<|close|>tools<|sep|>", *_K3_CALLS, separator=""),),
    # The response may open while thinking is unclosed (canitoolcall, k3-bug-response-only-completion).
    (ThinkingMarkup("<|open|>think<|sep|>", ("<|close|>think<|sep|>", "<|open|>response<|sep|>")), THINK),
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

_HARMONY_CALL = CallForm(
    "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>", _ARGUMENTS, "<|call|>"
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
    CallForm("{name}[ARGS]", _ARGUMENTS),
    CallForm("{name}[CALL_ID]{id}[ARGS]", _ARGUMENTS),
    # What is left where a server drops [ARGS], which is a special token.
    CallForm("{name}", _ARGUMENTS, repair="added the missing [ARGS]"),
    _JSON,
)
MISTRAL = Format(
    "mistral",
    (Block("[TOOL_CALLS]", _MISTRAL_CALLS),),
    (ThinkingMarkup("[THINK]", ("[/THINK]",), anywhere=True), THINK),
    Prompt(
        "[AVAILABLE_TOOLS]{tools}[/AVAILABLE_TOOLS]",
        "array",
        "first user",  # Mistral's template uses the last user turn, which defeats the prompt cache.
        "[TOOL_RESULTS]{content}[/TOOL_RESULTS]",
        separator="",
    ),
    silent=("</s>",),
    trims=False,
)
MISTRAL_V3 = replace(
    MISTRAL,
    name="mistral-v3",
    blocks=(_list("[TOOL_CALLS]", "", *_MISTRAL_CALLS[::-1]),),
    prompt=replace(
        MISTRAL.prompt,
        result='[TOOL_RESULTS]{"name": "{name}", "content": {content}}[/TOOL_RESULTS]',
        quoting="json",
    ),
)

_LLAMA_JSON = replace(
    _LEADING_JSON, forms=(CallForm("", JsonCall('{"name": "{name}", "parameters": "{arguments}"}')),)
)
_LLAMA_PYTHON = replace(_list("", "", _PYTHON, bare=True), leading=True)
_LLAMA_TAGGED = (
    Block("<|python_tag|>", (_JSON, _PYTHON)),
    _list("<|python_start|>", "<|python_end|>", _PYTHON, _JSON),
    Block("", (_JSON_FUNCTION,)),
)
LLAMA = Format(
    "llama",
    (_LLAMA_JSON, _LLAMA_PYTHON, *_LLAMA_TAGGED),
    prompt=Prompt(f"{_INTRODUCTION}\n\n{{tools}}", "indented", "first user"),
    silent=("<|eom_id|>", "<|eot_id|>", "<|eom|>", "<|eot|>"),
    trims=False,
)
LLAMA4 = replace(LLAMA, name="llama4", blocks=(_LLAMA_PYTHON, _LLAMA_JSON, *_LLAMA_TAGGED))

_GEMMA_PYTHON = replace(_PYTHON_BY_MISTAKE, head="call:{name}")
GEMMA4 = Format(
    "gemma4",
    (Block("<|tool_call>", (CallForm("call:{name}", KeyValue()), _GEMMA_PYTHON), "<tool_call|>"),),
    (ThinkingMarkup("<|channel>thought", ("<channel|>",), anywhere=True), THINK),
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

FUNCTIONGEMMA = Format(
    "functiongemma",
    (
        Block(
            "<start_function_call>", (CallForm("call:{name}", KeyValue("<escape>")),), "<end_function_call>"
        ),
    ),
    prompt=Prompt(result="<start_function_response>response:{name}{{content}}<end_function_response>"),
    silent=("<start_function_response>", "<end_of_turn>"),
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
    (_list("<|tool_call_start|>", "<|tool_call_end|>", _PYTHON, _JSON),),
    prompt=Prompt(
        f"{_INTRODUCTION} <|tool_list_start|>{{tools}}<|tool_list_end|>",
        "array",
        result="<|tool_response_start|>{content}<|tool_response_end|>",
    ),
)

_MINIMAX_PROMPT = Prompt(listing="tagged", result="<response>{content}</response>")
# MiniMax's models fall back on this, with a body in no fixed syntax (hermes-agent#35935).
_BRACKETED = _one_each("[TOOL_CALL]\n", "\n[/TOOL_CALL]", _JSON)
MINIMAX_M1 = Format("minimax-m1", (_section("<tool_calls>\n", "\n</tool_calls>", _JSON),))
MINIMAX_M2 = Format(
    "minimax-m2",
    (_section("<minimax:tool_call>\n", "\n</minimax:tool_call>", _invoke()), _BRACKETED),
    prompt=_MINIMAX_PROMPT,
)
_M3 = "]<]minimax[>["
_M3_CALL = CallForm(
    _M3 + '<invoke name="{name}">', Elements(_M3 + "<{key}>", _M3 + "</{key}>", "item"), _M3 + "</invoke>"
)
MINIMAX_M3 = Format(
    "minimax-m3",
    (_section(f"{_M3}<tool_call>\n", f"\n{_M3}</tool_call>", _M3_CALL), _BRACKETED),
    _thinking("<mm:think>", "</mm:think>"),
    _MINIMAX_PROMPT,
)

SEED_OSS = Format(
    "seed-oss",
    (_one_each("<seed:tool_call>\n", "\n</seed:tool_call>", _function("")),),
    _thinking("<seed:think>", "</seed:think>"),
    Prompt(listing="array"),
)

GRANITE = Format("granite", (_list("<|tool_call|>", "", _JSON), _TOOL_CALL), prompt=Prompt(listing="array"))

PHI = Format(
    "phi",
    # "functools" is an ordinary word, so only a list of calls makes it a marker.
    (_list("<|tool_call|>", "<|/tool_call|>", _JSON), _list("functools", "", _JSON, bare=True)),
    prompt=Prompt("<|tool|>{tools}<|/tool|>", "array", result="<|tool_response|>{content}", quoting="json"),
)

_COHERE_CALL = JsonCall('{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": "{arguments}"}')
_COMMAND_R_CALL = CallForm("", JsonCall('{"tool_name": "{name}", "parameters": "{arguments}"}'))
COHERE = Format(
    "cohere",
    (_list("<|START_ACTION|>", "<|END_ACTION|>", CallForm("", _COHERE_CALL, numbered_throughout=True)),),
    _thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Prompt(result="<|START_TOOL_RESULT|>{content}<|END_TOOL_RESULT|>"),
    silent=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    before_calls=("<|START_RESPONSE|>", "<|START_TEXT|>"),
)
COMMAND_R = Format(
    "command-r",
    (_list("Action:\n```json\n", "```", _COMMAND_R_CALL, bare=True),),
    prompt=Prompt(result="<results>\n{content}</results>"),
)

APERTUS = Format(
    "apertus",
    (_list("<|tools_prefix|>", "<|tools_suffix|>", CallForm("", JsonCall('{"{name}": "{arguments}"}'))),),
    _thinking("<|inner_prefix|>", "<|inner_suffix|>"),
)

_HY3_CALL = _keys_and_values("<tool_call:opensource>{name}<tool_sep:opensource>", "\n", "{}:opensource")
HY3 = Format(
    "hy3",
    (
        _section(
            "<tool_calls:opensource>\n",
            "\n</tool_calls:opensource>",
            replace(_HY3_CALL, tail="</tool_call:opensource>"),
        ),
    ),
    _thinking("<think:opensource>", "</think:opensource>"),
    Prompt(result="<tool_response:opensource>\n{content}\n</tool_response:opensource>"),
)

_K2_HORIZON_CALL = replace(_keys_and_values("<ifm|tool_call>{name}", "\n", "ifm|{}"), tail="</ifm|tool_call>")
K2_HORIZON = Format(
    "k2-horizon",
    (_section("<ifm|tool_calls>\n", "\n</ifm|tool_calls>", _K2_HORIZON_CALL),),
    _thinking("<ifm|think>", "</ifm|think>"),
)

_SOLAR_CALL = CallForm(
    "<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>", _ARGUMENTS, "<|tool_call:end|>"
)
SOLAR = Format(
    "solar",
    (_section("<|tool_calls|>", "", _SOLAR_CALL, separator=""),),
    _thinking("<|think|>", "<|end|>"),
    silent=("<|begin|>assistant", "<|content|>", "<|end|>", "<|calls|>"),
    before_calls=("<|begin|>assistant", "<|content|>"),
)

MUSE = Format(
    "muse",
    (_section("<atem:function_calls>\n", "\n</atem:function_calls>", _invoke("atem:")),),
    _thinking("to=self<|message|>", "<|eom|>"),
    Prompt(result='<tool_output name="{name}">\n{content}\n</tool_output>'),
    silent=("<|start|>assistant", "to={name}<|message|>", "<|eom|>", "<|eot|>"),
    before_calls=("<|start|>assistant", "to={name}<|message|>"),
)

_INKLING_CALL = JsonCall('{"name": "{name}", "args": "{arguments}"}')
INKLING = Format(
    "inkling",
    (
        _one_each("<|content_invoke_tool_json|>", "<|end_message|>", CallForm("", _INKLING_CALL)),
        # The tool's name usually comes first. Its opener also starts messages that are not calls.
        Block(
            "<|message_model|>",
            (CallForm("{name}<|content_invoke_tool_json|>", _INKLING_CALL),),
            "<|end_message|>",
            bare=True,
        ),
    ),
    (THINK, ThinkingMarkup("<|content_thinking|>", ("<|end_message|>",))),
    silent=("<|message_model|>", "<|content_text|>", "<|end_message|>", "<|content_model_end_sampling|>"),
    before_calls=("<|message_model|>", "<|content_text|>"),
)

GIGACHAT = Format(
    "gigachat",
    (Block("<|function_call|>", (_JSON,)), Block("function call<|role_sep|>\n", (_JSON,))),
    silent=("<|message_sep|>",),
    before_calls=("<|message_sep|>",),
)

FUNCTIONARY = Format(
    "functionary",
    (Block(">>>", (CallForm("{name}\n", _ARGUMENTS),), bare=True),),
    silent=(">>>all", "<|eot_id|>"),
    before_calls=(">>>all",),
)

_MINICPM_CALL = CallForm(
    '<function name="{name}">', Tagged('<param name="{key}">{value}</param>', escaping="cdata"), "</function>"
)
_STEP3_CALL = _invoke("steptml:")
_STEP3_CALL = replace(
    _STEP3_CALL,
    head="<｜tool_call_begin｜>function<｜tool_sep｜>" + _STEP3_CALL.head,
    tail=_STEP3_CALL.tail + "<｜tool_call_end｜>",
)

# LM Studio tells a model to write calls like this if its chat template does not support tools.
LM_STUDIO_BLOCK = _one_each("[TOOL_REQUEST]\n", "\n[END_TOOL_REQUEST]", _JSON)
# What Claude writes before Anthropic parses it. Open models that were trained on its output write it too.
CLAUDE = Format("claude", (_section("<function_calls>", "</function_calls>", _invoke(), _PYTHON),))

# Families that differ from the others only in the markup around their calls.
_OTHERS = {
    "dots": _section("<dots_function_call>\n", "\n</dots_function_call>", _invoke(), _JSON_BY_MISTAKE),
    "granite-20b": _one_each("<function_call> ", "", _JSON),
    "internlm": Block("<|action_start|><|plugin|>\n", (_JSON,), "<|action_end|>"),
    "jamba": _list("<tool_calls>", "</tool_calls>", _JSON),
    "longcat": _one_each("<longcat_tool_call>\n", "\n</longcat_tool_call>", _JSON),
    "minicpm5": _one_each("", "", _MINICPM_CALL),
    "nemotron": _list("<TOOLCALL>", "</TOOLCALL>", _JSON),
    "olmo3": _section("<function_calls>", "</function_calls>", _PYTHON),
    "step3": _section("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>", _STEP3_CALL),
    "zaya": _one_each("<zyphra_tool_call>\n", "\n</zyphra_tool_call>", _QWEN_FUNCTION),
}

FAMILIES = (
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
    FUNCTIONGEMMA,
    JSON,
    LFM2,
    MINIMAX_M1,
    MINIMAX_M2,
    MINIMAX_M3,
    SEED_OSS,
    GRANITE,
    PHI,
    COHERE,
    COMMAND_R,
    APERTUS,
    HY3,
    K2_HORIZON,
    SOLAR,
    MUSE,
    INKLING,
    GIGACHAT,
    FUNCTIONARY,
    *(Format(name, (block,)) for name, block in _OTHERS.items()),
)


def _any_family() -> Format:
    """The format for an unknown model. It reads every family's block whose opener is a tag.

    Blocks that share an opener are merged.
    """
    blocks: dict[str, Block] = {}
    for block in (block for format in FAMILIES if not format.channels for block in format.blocks):
        start = block.identity
        # <function=...> is read as a <tool_call> that lacks its opener.
        if not block.bare and start.startswith(("<", "[", "]<")) and block not in _LLAMA_TAGGED[2:]:
            known = blocks.setdefault(start, block)
            forms = (replace(form, foreign=False) for form in known.forms + block.forms)
            blocks[start] = replace(known, forms=tuple(dict.fromkeys(forms)))
    blocks |= {block.open.strip(): block for block in (*CLAUDE.blocks, LM_STUDIO_BLOCK)}
    spans = (span for format in FAMILIES for span in format.thinking if span.open.startswith(("<", "[")))
    thinking = tuple(
        dict.fromkeys(span if span is THINK else replace(span, anywhere=False) for span in spans)
    )
    silent = [text for format in FAMILIES for text in format.silent if text.startswith("<|")]
    silent.append(PHI.blocks[0].close)  # Phi shares its opener with Granite, which has no closer.
    return Format(
        "auto",
        tuple(blocks.values()),
        thinking,
        silent=tuple(dict.fromkeys(silent)),
        trims=False,
        is_guess=True,
    )


THINK_ONLY = Format("think")
AUTO = _any_family()
# For a closed model, whose text is always the answer. Cache entries are stored under this name.
AS_WRITTEN = Format("auto", thinking=(), trims=False)
FORMATS = (*FAMILIES, AUTO, THINK_ONLY)
# Formats that only a model's name selects. Each keeps the name of the format that it extends.
VARIANTS = {"hermes-or-bare-json": HERMES_OR_BARE_JSON}

"""What programs may rely on. A name or a flag may be added here, and never taken away."""

from importlib import import_module

import pytest
from typer.main import get_command

from toolwire.cli.app import app

NAMES = {
    "toolwire": """CallProgress ChatToolwire HistoryError Hooks InvalidToolCall InvalidToolCallsError
        LimitError Limits Provider ReasoningDelta Repair Reply StreamError StreamParser TextDelta ToolCall
        ToolwireError UsageError add_messages aparse_stream create_agent format_for
        init_chat_model message_field parse_stream
        route_tools to_langchain to_openai""",
    "toolwire.formats": "Format format_for format_from_template format_names register_format",
    "toolwire.gateway": "create_app",
    "toolwire.hooks": """HookRun HookWarning Hooks LongThreadState ThreadBusyError ThreadLock Trace
        create_agent pausing""",
    "toolwire.middleware": """AnswerInvalidCalls Audit LoopGuard MessageQuota Reask ResponseCache ResultLimit
        Shortcut ToolLoopError ToolRules WordGuard""",
    "toolwire.testing": "ScriptedModel call record replay",
}
MODEL = "-m --model --base-url --provider --key-env --api"
AGENT = f"""{MODEL} --format --max-tokens --extra-body --tools --mcp --middleware --approve
    --no-approve --system --thread --db --trace --thinking"""
FLAGS = {
    "demo": f"{MODEL} --format --trace",
    "parse": "--format --tools --prompt-tail",
    "probe": f"{MODEL} --json",
    "chat": AGENT,
    "run": f"{AGENT} --decide --json",
    "serve": f"""{MODEL} --format --thinking --max-tokens --extra-body --middleware --models
        --timeout --reask --host --port
        --workers --record""",
    "compare": "--models --samples --concurrency --min-success --json",
    "threads": "--db --json --delete",
}


@pytest.mark.parametrize("package", NAMES)
def test_the_public_names(package):
    module = import_module(package)
    assert sorted(module.__all__) == sorted(NAMES[package].split())
    assert [getattr(module, name).__name__ for name in module.__all__] == module.__all__


def test_the_commands_and_their_flags():
    found = {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        for name, command in get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}

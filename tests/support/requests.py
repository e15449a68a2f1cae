"""The core's types out of the dicts of chat completions, which tests are quicker to write in."""

from toolwire.core.conversation import Request
from toolwire.core.history.reading import read_history
from toolwire.core.history.repair import repair_history, unreported
from toolwire.core.protocols.chat import encode_messages
from toolwire.core.providers import UNKNOWN
from toolwire.core.tools import read_choice, read_tools
from toolwire.formats.prompts import write_prompt
from toolwire.formats.registry import resolve_format


def request_of(messages, tools=None, choice=None, options=None):
    offered = read_tools(tools)
    return Request(read_history(messages), offered, read_choice(choice, offered), options or {})


def schemas_of(tools):
    return {tool.name: tool.parameters or {} for tool in read_tools(tools) if tool.is_function}


def prompted(format, messages, tools, choice=None):
    request = request_of(messages, tools, choice)
    if any(message.calls for message in request.messages):
        request.messages[:] = repair_history(request.messages, UNKNOWN, unreported)
    return encode_messages(write_prompt(resolve_format(format), request), UNKNOWN)

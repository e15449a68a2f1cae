"""The core's types out of the dicts of chat completions, which tests are quicker to write in."""

from toolwire.conversation import Request
from toolwire.formats.prompts import write_prompt
from toolwire.formats.registry import resolve_format
from toolwire.history.reading import read_history
from toolwire.history.repair import repair_history, unreported
from toolwire.protocols.chat import encode_messages
from toolwire.providers import UNKNOWN
from toolwire.tools import read_choice, read_tools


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

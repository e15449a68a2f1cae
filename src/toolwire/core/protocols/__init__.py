"""The wire protocols. Each only encodes a request and decodes a reply."""

from toolwire.core.protocols.base import Protocol
from toolwire.core.protocols.chat import CHAT
from toolwire.core.protocols.messages import MESSAGES
from toolwire.core.protocols.ollama import OLLAMA
from toolwire.core.protocols.responses import RESPONSES

# Chat completions are tried last when a stream's protocol is detected, since their shape varies the most.
PROTOCOLS: dict[str, Protocol] = {protocol.api: protocol for protocol in (RESPONSES, MESSAGES, OLLAMA, CHAT)}

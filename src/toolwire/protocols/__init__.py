"""The wire protocols. Each only encodes a request and decodes a reply."""

from toolwire.protocols.base import Protocol
from toolwire.protocols.chat import CHAT
from toolwire.protocols.messages import MESSAGES
from toolwire.protocols.ollama import OLLAMA
from toolwire.protocols.responses import RESPONSES

# Chat completions come last, since servers bend their shape the most.
PROTOCOLS: dict[str, Protocol] = {protocol.api: protocol for protocol in (RESPONSES, MESSAGES, OLLAMA, CHAT)}

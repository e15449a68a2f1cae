"""The wire protocols. Each only encodes a request and decodes a reply."""

from toolwire.core.protocols.base import Protocol
from toolwire.core.protocols.chat import CHAT
from toolwire.core.protocols.messages import MESSAGES
from toolwire.core.protocols.ollama import OLLAMA
from toolwire.core.protocols.responses import RESPONSES

# Chat completions come last, since servers bend their shape the most.
PROTOCOLS: dict[str, Protocol] = {protocol.api: protocol for protocol in (RESPONSES, MESSAGES, OLLAMA, CHAT)}

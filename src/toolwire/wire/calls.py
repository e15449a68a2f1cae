from toolwire.conversation import InvalidToolCall, ToolCall

__all__ = ["InvalidToolCall", "ToolCall"]

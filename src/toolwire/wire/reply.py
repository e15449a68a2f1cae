from toolwire.reply import Reply

__all__ = ["Reply"]

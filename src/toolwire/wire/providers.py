from toolwire.providers import Provider

__all__ = ["Provider"]

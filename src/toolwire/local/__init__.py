"""The embedded model: transformers, in this process. Needs the extra `local`."""

from toolwire.local.source import Local

__all__ = ["Local"]

"""toolwire's guarantees and middleware over HTTP, for clients in any language. Needs the extra `serve`."""

from toolwire.gateway.app import create_app

__all__ = ["create_app"]

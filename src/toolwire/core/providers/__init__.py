"""What providers and model families ask of a request, as data."""

from toolwire.core.providers.catalog import UNKNOWN, for_model, is_home, provider_at, provider_behind
from toolwire.core.providers.description import PROVIDERS, Provider

__all__ = ["PROVIDERS", "UNKNOWN", "Provider", "for_model", "is_home", "provider_at", "provider_behind"]

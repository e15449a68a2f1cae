"""What providers and model families ask of a request, as data."""

from toolwire.providers.catalog import UNKNOWN, for_api, for_model, is_home, provider_at
from toolwire.providers.description import PROVIDERS, Provider

__all__ = ["PROVIDERS", "UNKNOWN", "Provider", "for_api", "for_model", "is_home", "provider_at"]

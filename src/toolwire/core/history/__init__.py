"""A history of any shape as messages, and its repair for a provider."""

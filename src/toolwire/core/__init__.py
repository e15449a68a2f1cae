"""Requests, replies and the rules for them. Nothing here does I/O or loads LangChain."""

"""Asks a model and reads its reply, on any source. Nothing here imports LangChain."""

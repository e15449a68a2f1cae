"""Deriving a format from a chat template, by rendering made-up conversations and comparing the texts."""

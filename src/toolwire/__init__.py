"""Reliable tool calls from any model, and agent middleware in any LangGraph graph."""

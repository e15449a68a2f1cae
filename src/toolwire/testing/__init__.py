"""Doubles and replay for your own tests."""

from toolwire.testing.recording import record, replay
from toolwire.testing.scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call", "record", "replay"]

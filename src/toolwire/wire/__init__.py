"""The OpenAI wire format, both ways, with no I/O: deltas to a reply, history to a request."""

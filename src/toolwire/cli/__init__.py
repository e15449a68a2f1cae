"""The `toolwire` command."""

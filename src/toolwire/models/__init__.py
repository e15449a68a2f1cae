"""`ChatToolwire`, and the sources that it reads from."""

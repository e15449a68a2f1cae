"""`Hooks.attach`: the hooks around the nodes of a graph that already exists."""

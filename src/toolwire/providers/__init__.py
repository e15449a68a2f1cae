"""What providers and model families ask of a request, as data."""

"""Recordings of real traffic: writing them, and reading them as exchanges and as turns."""

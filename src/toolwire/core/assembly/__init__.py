"""Deltas to events and one `Message`."""

"""Deltas to events and one `Reply`, and the verdict on a reply."""

"""Heads turn features and noise into an action chunk."""

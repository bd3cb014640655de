"""The learning loops, and what they share: the collector, replay, checkpoints and tracking."""

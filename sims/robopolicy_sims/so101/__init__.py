"""The SO-101 arm and its tasks."""

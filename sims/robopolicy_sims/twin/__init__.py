"""A twin of a real arm: its file, and how its servos and cameras are fitted."""

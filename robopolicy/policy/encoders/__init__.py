"""Encoders turn one camera's images into features."""

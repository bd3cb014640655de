"""Encoders turn images and an instruction into features."""

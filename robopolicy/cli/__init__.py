"""The commands: each is a plain function, and this is the only package that wires the others together."""

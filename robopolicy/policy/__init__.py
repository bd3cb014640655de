"""Policies as torch modules: cloned ones, the wrappers that refine them, and their files."""

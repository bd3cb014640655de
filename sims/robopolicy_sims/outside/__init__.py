"""Other projects' environments as tasks."""

"""The `robopolicy data` commands."""

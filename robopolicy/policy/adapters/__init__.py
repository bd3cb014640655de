"""Policies that others trained or serve, behind our contract."""

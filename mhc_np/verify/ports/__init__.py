"""Calling a user's function."""

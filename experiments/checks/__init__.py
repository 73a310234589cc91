"""Runs that are too large for the tests, and that fail if a result is wrong."""

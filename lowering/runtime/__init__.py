"""Calling what was built."""

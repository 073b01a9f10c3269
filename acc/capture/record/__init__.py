"""Turning a running model's torch calls and sizes into nodes."""

"""Seeing what the model's own Python does: its checks, and the code that it can reach."""

"""Converters that call the hand-written kernels, with their weights and the choice among them."""

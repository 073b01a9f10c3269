"""Comparing with eager, finding the op at fault, profiling, and the HTML report."""

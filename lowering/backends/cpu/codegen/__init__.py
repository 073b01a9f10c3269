"""A schedule as C: its loops, its steps, and where each tensor lies in the arena."""

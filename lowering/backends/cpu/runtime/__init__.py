"""Loading a built program, and calling it."""

"""What a call of a graph needs around it. Nothing here imports the tracer."""

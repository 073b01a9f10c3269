"""Finding, and putting back, what a run of the model changes."""

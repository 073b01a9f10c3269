"""Lowered modules outside the process that made them: the saved file, and pickles."""

"""`calibration` and `max_error`: fitting a model in fewer bits to the user's calls."""

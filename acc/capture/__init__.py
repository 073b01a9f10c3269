"""Running a model once and recording what it does. `session.capture` is the way in."""

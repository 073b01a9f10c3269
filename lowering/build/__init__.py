"""From a captured graph to built programs. `pipeline.build` is the way in."""

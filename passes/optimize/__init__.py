"""The passes that make a pure graph faster. `passes.pipeline` has their order."""

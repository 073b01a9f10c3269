"""The passes that fix a graph to its sizes and make it pure."""

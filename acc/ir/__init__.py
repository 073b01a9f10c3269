"""The graph: its ops, what each node knows, and the containers that values come in."""

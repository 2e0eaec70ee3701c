"""The graph, the rule registry and the machinery that runs both. It knows no file format."""

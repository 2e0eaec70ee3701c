"""Reading, writing, searching and ranking by index."""

"""Numbers of few bits: their formats, and arithmetic on them."""

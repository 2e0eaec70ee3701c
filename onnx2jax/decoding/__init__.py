"""`Decoder`: runs a language model token by token, on a cache of fixed capacity."""

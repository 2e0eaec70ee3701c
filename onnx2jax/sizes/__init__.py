"""Lets one compiled program serve many sizes: `Padded`, `max_dims=` and `max_sizes=`."""

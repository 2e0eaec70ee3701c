"""The parts of `Decoder`."""

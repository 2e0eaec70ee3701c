"""What TensorFlow does as it loads a model: the reader repeats it, and the writer arranges it."""

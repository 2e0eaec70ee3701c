"""Changes to a finished graph, for patterns that TensorFlow and Keras write."""

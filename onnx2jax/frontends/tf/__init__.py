"""The TensorFlow frontend. It reads TensorFlow's files without TensorFlow."""

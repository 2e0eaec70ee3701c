"""The functions of the operators that TFLite took over from TensorFlow. Each registers them."""

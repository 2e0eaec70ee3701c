"""What several frontends have in common, above all TensorFlow's and TFLite's rules."""

"""What the frontends for TensorFlow and TFLite have in common. Each registers its own rules."""

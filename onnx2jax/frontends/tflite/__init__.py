"""The frontend for TFLite files."""

"""What users hold: `convert` and its options, `Model`, taps, adapters, and storage."""

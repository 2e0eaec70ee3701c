"""What the command line does with a model: inspect, check, time and export it."""

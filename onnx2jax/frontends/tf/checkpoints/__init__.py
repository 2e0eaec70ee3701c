"""The files that hold the variables of a SavedModel."""

"""A model with its loss, for each task."""

"""The training state, and the pure train and evaluation steps."""

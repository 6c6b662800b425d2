"""A run's size, memory and time, known before it starts."""

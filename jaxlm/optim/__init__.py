"""Schedules, parameter groups and optimizers, as optax transforms."""

"""The schema of every setting, and its loading and validation. Nothing here imports JAX."""

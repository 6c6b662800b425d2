"""Translates other frameworks' configs. No JAX."""

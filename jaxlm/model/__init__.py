"""The transformer, as Flax NNX modules that hold parameters and name their axes."""

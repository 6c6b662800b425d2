"""Fast kernels, each beside a plain reference."""

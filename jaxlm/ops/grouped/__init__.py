"""The grouped matmul: rows that are sorted by expert, each times its own expert's matrix."""

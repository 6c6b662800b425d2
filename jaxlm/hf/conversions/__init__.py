"""What a family's table refers to, where one of transformers' keys or tensors is not simply one of ours."""

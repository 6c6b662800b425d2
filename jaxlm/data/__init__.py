"""From users' files to batches: readers, tokenizers, the token cache and the order of samples."""

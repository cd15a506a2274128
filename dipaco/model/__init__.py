"""A path as a transformers model, and its inner training loop."""

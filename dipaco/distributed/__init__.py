"""Processes that compute together over torch.distributed. They belong to one person, so they trust each other."""

"""Which path a document takes, in training and in evaluation."""

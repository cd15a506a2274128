"""`serve`: OpenAI's HTTP API in front of a run's model."""

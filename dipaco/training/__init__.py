"""The trainer, and `train`, which drives it in lock-step without a swarm."""

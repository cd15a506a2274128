"""Reads a swarm or a node without changing it: status, alarms, loss history and metrics."""

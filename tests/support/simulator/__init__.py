"""Runs whole nodes, as `join` and `bootstrap` do, on a fake clock, network and disk. A seed decides everything."""

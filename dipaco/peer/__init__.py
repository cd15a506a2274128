"""The programs that put the parts together: volunteer, bootstrap node, one-machine trainer and their tools."""

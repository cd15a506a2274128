"""A run on disk and on mirrors: logs, module states, replaced histories and a node's state folder."""

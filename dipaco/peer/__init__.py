"""A live node: a volunteer or a bootstrap node. `node.py` lists its parts."""

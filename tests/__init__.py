import os

# Before torch loads. Tests share few cores among many processes, where threads that spin make everything crawl.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

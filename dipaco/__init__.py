"""Strangers train one DiPaCo language model together. The interface is the `dipaco-peer` command."""

import os

# OpenMP reads this once, as torch loads. On a busy machine, threads that spin take the cores of those that work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

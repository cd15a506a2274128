import dipaco  # noqa: F401 (before torch, whose threads it sets to wait passively)

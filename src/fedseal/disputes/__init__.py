"""Claims that an arbiter can check, and the finding."""

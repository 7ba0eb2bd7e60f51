"""A secret offset on each recipient's copy, which names who leaked it."""

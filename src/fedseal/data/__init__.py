"""Sources of examples, and their partition among clients."""

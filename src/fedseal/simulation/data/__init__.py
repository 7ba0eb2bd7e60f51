"""The simulator's sources of examples, and their partition among clients."""

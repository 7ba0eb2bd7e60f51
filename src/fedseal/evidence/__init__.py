"""Keys, the registry, suspects and verdicts."""

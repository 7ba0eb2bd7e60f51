"""Ways to remove or forge a mark."""

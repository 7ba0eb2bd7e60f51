"""Who runs the clients' training: one at a time, or together."""

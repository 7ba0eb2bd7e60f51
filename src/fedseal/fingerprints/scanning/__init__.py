"""Tracing many suspects at once, into one table."""

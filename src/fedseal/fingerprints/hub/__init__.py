"""Tracing a repository on the Hub from as little of it as will settle the question."""

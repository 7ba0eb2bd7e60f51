"""Measuring copies on natural examples, and tracing the students that are distilled from them."""

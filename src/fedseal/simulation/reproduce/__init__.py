"""The tables and figures of both papers, as grids of experiments."""

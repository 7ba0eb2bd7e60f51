"""The formats of one file of weights: a module for each, and the table that lists them."""

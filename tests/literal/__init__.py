"""Slow NumPy versions, written from the published rules, to check the fast ones against."""

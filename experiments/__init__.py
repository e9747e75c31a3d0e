"""Experiments and benchmarks for optax_lbfgs. Run `python -m experiments --help`."""

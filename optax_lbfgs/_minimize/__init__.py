"""Whole solves: the objective, the solvers, their loop, and what follows from a minimum."""

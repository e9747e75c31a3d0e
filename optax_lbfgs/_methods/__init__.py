"""One file for each public optimizer.

Algorithm and equation numbers are those of Z.-S. Huang, "Stochastic Quasi-Newton Methods for
Training Deep Neural Networks", master's thesis, National Taiwan University, 2025.
"""

"""The CUTEst problems, and the solvers that are compared on them."""

"""The experiments of Z.-S. Huang's thesis: its figures, and the runs that reproduce them."""

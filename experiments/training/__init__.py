"""Mini-batch training: compiled stretches of steps, the loop over them, and run folders."""

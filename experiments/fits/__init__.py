"""Full-batch workloads with reference solutions, and the race between optimizers on them."""

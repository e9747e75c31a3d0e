"""The race on noisy mini-batches: wall time to the final loss of tuned Adam."""

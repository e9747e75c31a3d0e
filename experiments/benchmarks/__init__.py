"""The cost of one optimizer step, apart from the loss and its gradient."""

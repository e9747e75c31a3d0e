"""Flax models. Those for mini-batch training are called as `model(inputs, training)`."""

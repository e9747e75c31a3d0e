"""The line search, its projected path, and an adapter for those of optax."""

"""Algebra, stacking and sharding on pytrees. It knows no optimizer."""

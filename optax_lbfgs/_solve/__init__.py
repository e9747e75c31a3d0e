"""`minimize`: the whole loop around a line-search optimizer."""

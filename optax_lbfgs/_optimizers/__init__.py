"""The named optimizers. Each one checks its settings and picks parts."""

"""Opens the states that any released format has stored."""

"""The three choices that tell one limited-memory method from another."""

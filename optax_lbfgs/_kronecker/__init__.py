"""Which axes form a matrix, and its factors, eigenbases and inverse roots."""

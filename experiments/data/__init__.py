"""Data sets, as NumPy arrays. Nothing is downloaded, and nothing is unpickled."""

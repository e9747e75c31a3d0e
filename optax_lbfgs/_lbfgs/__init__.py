"""The limited-memory step and its parts."""

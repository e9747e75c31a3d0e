"""The limited-memory step that every optimizer shares. It names no part."""

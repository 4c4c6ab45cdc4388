"""Reads and validates design, board and project files."""

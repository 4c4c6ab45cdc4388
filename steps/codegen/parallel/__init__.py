"""Generates the core for ``io: parallel``: one pipeline with constant weights that accepts a sample per cycle."""

"""Exposes the pipeline's steps as doit tasks. No other package imports doit."""

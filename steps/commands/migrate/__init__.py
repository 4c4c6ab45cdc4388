"""Translates other tools' configurations into a design's settings, with notes on what has no equivalent."""

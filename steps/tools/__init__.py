"""Wrappers around the external programs and libraries that steps run."""

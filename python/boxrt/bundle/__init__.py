"""Exported bundles: their format, and how one is checked and loaded."""

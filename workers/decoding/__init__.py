"""Decoding photos and reading their metadata."""

"""Evaluation of text search."""

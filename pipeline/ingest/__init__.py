"""Scans, their schedule and the broker."""

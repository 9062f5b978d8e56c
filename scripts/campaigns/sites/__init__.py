"""Sharded sites as real processes, through the public API."""

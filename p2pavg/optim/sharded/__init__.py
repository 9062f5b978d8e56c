"""The outer state of a site whose parameters are sharded, cut among its ranks."""

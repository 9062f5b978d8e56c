"""The ranks of one peer, their shards, and copies to and from their devices."""

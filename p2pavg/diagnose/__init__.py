"""Crawls a swarm, finds what is wrong with it, and shows both."""

"""A diagnosis as text, DOT, a page and metrics. Whatever peers have said stays text in each of them."""

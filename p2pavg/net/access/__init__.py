"""Who is let in: keys, their text, the owners' orders, and the gate that applies both."""

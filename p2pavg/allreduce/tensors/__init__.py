"""The user's tensors as a range of wire bytes, on whatever device they are."""

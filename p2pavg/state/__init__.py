"""A state as a manifest and bytes: serving it, and downloading it. Nothing here imports torch."""

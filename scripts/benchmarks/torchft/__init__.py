"""The time to a given loss on home links, beside torchft's DiLoCo."""

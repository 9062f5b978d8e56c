"""Finding a group, and agreeing on whether its round is applied."""

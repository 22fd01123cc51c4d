"""Pictures: where they come from, their pixels, and their place in a prompt."""

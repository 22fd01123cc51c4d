"""The routes: those that generate, those that only handle text, and those that report."""

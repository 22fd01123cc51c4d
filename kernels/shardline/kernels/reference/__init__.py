"""The specification of every op, in slow NumPy. Only tests use it."""

"""Model files and the one model definition that runs every family."""

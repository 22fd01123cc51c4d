"""Processes for native code that a client's input could crash, stall or inflate."""

"""Decides what each step computes. It knows no Ray, socket, clock or back end."""

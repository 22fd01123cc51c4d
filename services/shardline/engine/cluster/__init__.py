"""Everything that touches Ray, which places, starts and watches processes but carries no tokens."""

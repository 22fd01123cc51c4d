"""A server's replicas: starting them, handing them requests, and outliving them."""

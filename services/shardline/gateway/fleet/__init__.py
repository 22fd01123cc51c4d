"""The gateway's side of its replicas: starting them, routing to them, and outliving them."""

"""The HTTP application: routes, access control and streaming."""

"""The one path that every dialect shares: a job, its requests to the fleet, and its events."""

"""What operators watch: the Prometheus series."""

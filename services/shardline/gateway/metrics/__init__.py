"""What operators watch: Prometheus series and logs."""

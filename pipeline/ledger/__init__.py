"""The file state machine, leases, results, model versions and status."""

"""One leader for any Kubernetes workload."""

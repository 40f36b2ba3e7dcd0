"""Programs under Tenure's care: the runner that is injected into a container, and `tenure run`."""

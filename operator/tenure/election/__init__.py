"""The lease: its records, its state machine and the driver that runs it on a store."""

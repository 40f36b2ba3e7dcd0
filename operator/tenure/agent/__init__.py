"""The sidecar: it campaigns, gates traffic, answers the application and fires its jobs."""

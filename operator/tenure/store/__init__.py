"""Versioned keys on Raft or ZooKeeper. Nothing here knows of leaders."""

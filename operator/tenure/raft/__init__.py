"""Raft with a leader lease."""

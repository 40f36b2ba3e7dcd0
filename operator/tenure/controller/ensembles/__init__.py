"""Ensembles: their objects, credentials and status."""

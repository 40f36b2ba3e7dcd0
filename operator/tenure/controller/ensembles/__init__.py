"""Ensembles: their objects, credentials and status."""

from tenure.controller.ensembles.manager import Ensembles

__all__ = ["Ensembles"]

"""Promotion: which member's copy of the data may lead, and when each member runs which hook."""

"""LeadershipGroups: the roster, routing, owned objects and status."""

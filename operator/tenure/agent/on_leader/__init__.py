"""`spec.runOnLeader`: containers whose command runs only while this member leads.

containers.py  ties each container to its election, and tells the health check and the kubelet about it
command_run.py one run of the command, in one tenure
probes.py      the container's own probes and lifecycle hooks
"""

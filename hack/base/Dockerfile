# Turns an image made by "hack/cluster base" into one that the nodes can run.
ARG BASE
FROM ${BASE}

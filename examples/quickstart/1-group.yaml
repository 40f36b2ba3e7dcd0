# One leader among the pods that have the label tenure.dev/group: hello.
# The Service hello-leader reaches it. The chart's shared ensemble holds the election.
# If that is off, the group gets three Raft nodes of its own.
apiVersion: tenure.dev/v1alpha1
kind: LeadershipGroup
metadata:
  name: hello
spec:
  ports:
    - {name: http, port: 80, targetPort: 8080}

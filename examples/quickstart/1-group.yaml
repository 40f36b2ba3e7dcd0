# One leader among the pods that have the label tenure.dev/group: hello.
# The Service hello-leader reaches it, and three Raft nodes are deployed to hold the election.
apiVersion: tenure.dev/v1alpha1
kind: LeadershipGroup
metadata:
  name: hello
spec:
  ports:
    - {name: http, port: 80, targetPort: 8080}

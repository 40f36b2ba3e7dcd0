# Optional: a Service of your own can select the leader too. Send it to the gate, gate-<port name>.
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  # The lease says who serves. Without this, a leader that is marked NotReady for a moment refuses connections.
  publishNotReadyAddresses: true
  selector:
    tenure.dev/group: hello
    tenure.dev/role: leader
  ports:
    - {name: http, port: 80, targetPort: gate-http}

# Optional: a Service of your own can select the leader too. Send it to the gate, gate-<port name>.
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  selector:
    tenure.dev/group: hello
    tenure.dev/role: leader
  ports:
    - {name: http, port: 80, targetPort: gate-http}

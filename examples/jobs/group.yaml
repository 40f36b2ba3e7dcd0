# The quickstart's group, with jobs. The leader's agent POSTs them to its own app.
apiVersion: tenure.dev/v1alpha1
kind: LeadershipGroup
metadata:
  name: hello
spec:
  ports:
    - {name: http, port: 80, targetPort: 8080}
  jobs:
    - name: poll
      schedule: "*/2 * * * * *"  # six fields: the first is seconds
      httpPost: {path: /run/poll, port: 8080}
      startingDeadline: 1m  # after an outage, skip what is older than this
    - name: invoices
      schedule: "30 2 * * MON-FRI"
      timeZone: Europe/Berlin
      httpPost: {path: /run/invoices, port: 8080}
      timeout: 30m

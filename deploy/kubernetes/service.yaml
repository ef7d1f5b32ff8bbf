apiVersion: v1
kind: Service
metadata:
  name: vlnse
spec:
  # Headless: the name gives every ready pod, and clients spread episodes over them. A cluster IP would
  # tie each client's one connection to one pod, even while that pod drains.
  clusterIP: None
  selector: { app.kubernetes.io/name: vlnse }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }

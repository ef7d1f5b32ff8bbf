apiVersion: v1
kind: Service
metadata:
  name: vlnse
spec:
  # Headless: the name gives every ready pod, and clients spread episodes over them. A cluster IP would
  # tie all of a client's episodes to one pod, since they share a connection.
  clusterIP: None
  selector: { app.kubernetes.io/name: vlnse }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }

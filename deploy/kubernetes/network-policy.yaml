apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vlnse
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: vlnse }
  policyTypes: [Ingress, Egress] # with no egress rule: the server calls nobody
  ingress:
    - ports: [{ port: grpc }] # TLS and the token guard this one
    - ports: [{ port: metrics }] # nothing guards this one
      from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }

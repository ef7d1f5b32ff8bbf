# Needs the Secret `vlnse` and the volume claim `vlnse-models`. See docs/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vlnse
spec:
  replicas: 3
  # A gRPC client looks a name up at most every 30 s, so a rollout must not replace pods faster.
  minReadySeconds: 35
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: vlnse }
  template:
    metadata:
      labels: { app.kubernetes.io/name: vlnse }
    spec:
      terminationGracePeriodSeconds: 35 # 5 of preStop, up to 25 of draining, and 5 to spare
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: vlnse }
      containers:
        - name: server
          image: registry.example/vlnse:0.1.0 # replace with where you pushed it
          args:
            - --bundle=/models/best.bundle
            - --tls-cert=/secrets/tls.crt
            - --tls-key=/secrets/tls.key
            - --token-file=/secrets/token
            - --metrics-host=0.0.0.0 # for probes and Prometheus; network-policy.yaml keeps others out
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
          # The kubelet's gRPC probe has no TLS, so these ask /ready, which opens once the bundle is verified.
          startupProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          # A full server stays ready. One that is unready for a minute is hung, and is restarted.
          livenessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # so that balancers drop the pod before it refuses new episodes
          # The server takes its thread count and its memory budget from these limits.
          resources:
            limits: { cpu: "4", memory: 6Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: secrets, mountPath: /secrets, readOnly: true }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: vlnse-models, readOnly: true }
        - name: secrets
          secret: { secretName: vlnse }

apiVersion: apps/v1
kind: Deployment
metadata:
  name: reprise-valkey
spec:
  selector:
    matchLabels: { app: reprise-valkey }
  template:
    metadata:
      labels: { app: reprise-valkey }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: valkey/valkey:9-alpine
          command: [valkey-server]
          args: [--requirepass, $(VALKEY_PASSWORD), --maxmemory, 12gb, --maxmemory-policy, allkeys-lru, --save, ""]
          env:
            - name: VALKEY_PASSWORD
              valueFrom: { secretKeyRef: { name: reprise, key: valkey-password } }
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: redis }
          resources:
            requests: { cpu: "1", memory: 16Gi }
            limits: { memory: 16Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: reprise-valkey
spec:
  selector: { app: reprise-valkey }
  ports:
    - { name: redis, port: 6379 }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: reprise-valkey
spec:
  podSelector:
    matchLabels: { app: reprise-valkey }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: reprise-worker }
      ports:
        - port: 6379

apiVersion: apps/v1
kind: Deployment
metadata:
  name: reprise-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app: reprise-worker }
  template:
    metadata:
      labels: { app: reprise-worker }
    spec:
      automountServiceAccountToken: false
      # A Service's variables would start with REPRISE_, and be read as settings.
      enableServiceLinks: false
      # Shutdown takes 5 seconds for the preStop sleep, up to 25 to drain requests, and 20 to flush the tiers.
      terminationGracePeriodSeconds: 55
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: reprise
          image: reprise:cuda
          env:
            - { name: REPRISE_MODEL, value: Qwen/Qwen3-0.6B }
            - { name: REPRISE_OPEN_ROUTER_ROUTES, value: "1" }
            - name: REPRISE_API_KEYS
              valueFrom: { secretKeyRef: { name: reprise, key: api-keys } }
            - name: REPRISE_ADMIN_KEY
              valueFrom: { secretKeyRef: { name: reprise, key: admin-key } }
            - name: HF_TOKEN
              valueFrom: { secretKeyRef: { name: reprise, key: hf-token, optional: true } }
            - name: VALKEY_PASSWORD
              valueFrom: { secretKeyRef: { name: reprise, key: valkey-password } }
            - { name: REPRISE_REMOTE_CACHE, value: "redis://:$(VALKEY_PASSWORD)@reprise-valkey:6379" }
          ports:
            - { name: http, containerPort: 8000 }
          # Up to 30 minutes, to download a model.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          # The router must stop sending before the server stops listening.
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
          # With twice the KV pool's size in memory, a worker also gets a host tier. See docs/tiers.md.
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: models, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reprise-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: reprise-worker }
---
# The router routes are unauthenticated, so only pods with this label may reach a worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: reprise-worker
spec:
  podSelector:
    matchLabels: { app: reprise-worker }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { reprise-client: "true" }
      ports:
        - port: 8000

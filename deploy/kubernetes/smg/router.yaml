# One replica, because each would keep its own index of the workers' cached prefixes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reprise-router
spec:
  selector:
    matchLabels: { app: reprise-router }
  template:
    metadata:
      labels: { app: reprise-router, reprise-client: "true" }
    spec:
      serviceAccountName: reprise-router
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: router
          image: reprise-router:1.13.0
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=cache_aware
            - --sticky-sessions
            - --load-monitor-interval=1
            # Without this, any client could register a worker, and receive the others' keys and prompts.
            - --control-plane-api-keys=operator:operator:admin:$(ADMIN_KEY)
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --selector=app=reprise-worker
          env:
            - name: ADMIN_KEY
              valueFrom: { secretKeyRef: { name: reprise, key: admin-key } }
            - name: NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /readiness, port: http }
          livenessProbe:
            httpGet: { path: /liveness, port: http }
            initialDelaySeconds: 10
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: reprise-router
spec:
  selector: { app: reprise-router }
  ports:
    - { name: http, port: 8000 }
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reprise-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: reprise-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: reprise-router
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: reprise-router }
subjects:
  - { kind: ServiceAccount, name: reprise-router }

# KV events contain every tenant's prompts, so give this label only to the endpoint picker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: reprise-kv-events
spec:
  podSelector:
    matchLabels: { app: reprise-worker }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { reprise-kv-subscriber: "true" }
      ports:
        - port: 5557

# The base: the workers and their remote KV tier. Apply the overlay ../smg or ../llm-d.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workers.yaml
  - valkey.yaml

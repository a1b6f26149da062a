# The workers for llm-d, whose own chart installs the gateway, the pool and the endpoint picker. See docs/fleet.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: reprise
resources:
  - ../workers
  - events-policy.yaml
patches:
  - path: events.yaml
images:
  - { name: reprise, newName: registry.example.com/reprise }

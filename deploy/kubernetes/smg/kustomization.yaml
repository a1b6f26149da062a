# The workers behind SMG. See docs/fleet.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: reprise
resources:
  - ../workers
  - router.yaml
images:
  - { name: reprise, newName: registry.example.com/reprise }
  - { name: reprise-router, newName: registry.example.com/reprise-router }

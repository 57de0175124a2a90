# The Secret `scenetag` is yours to make: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - settings.yaml
  - migrate.yaml
  - workers.yaml
  - backfill.yaml
images:
  - name: scenetag
    newName: registry.example.com/scenetag
    newTag: 0.3.0

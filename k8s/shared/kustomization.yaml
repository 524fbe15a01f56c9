# Applied once to a namespace. It is separate so that deleting a cluster or a job never deletes the runs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [storage.yaml, network-policy.yaml]

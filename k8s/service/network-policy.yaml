# Any pod may reach the API, which requires its key.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: marl-serve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: marl}
  policyTypes: [Ingress]
  ingress:
    - from: [{namespaceSelector: {}}]
      ports: [{port: 8000}]

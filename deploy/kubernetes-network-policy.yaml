# Only the Dask operator may call the HTTP API of the scheduler in kubernetes.yaml.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: wsi-scheduler
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: wsi, dask.org/component: scheduler}
  policyTypes: [Ingress]
  ingress:
    # Workers and clients authenticate with TLS certificates.
    - ports: [{port: 8786, protocol: TCP}]
    - ports: [{port: 8787, protocol: TCP}]
      from:
        # The namespace in the operator's installation instructions, and the label of its chart.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
          podSelector:
            matchLabels: {app.kubernetes.io/name: dask-kubernetes-operator}
---
# The scheduler requires this empty object, which shows that this file was applied.
apiVersion: v1
kind: ConfigMap
metadata:
  name: wsi-network-policy

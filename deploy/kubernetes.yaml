# A cluster for the Dask operator, reachable only inside Kubernetes. See docs/clusters.md.
# Apply it together with kubernetes-network-policy.yaml.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: wsi
spec:
  worker:
    replicas: 32
    spec:
      containers:
        - name: worker
          image: registry.example.org/wsi:0.3.0
          # By default, Dask would divide the pod's memory by the number of cores of the node.
          args: [dask, worker, "tls://wsi-scheduler:8786", --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 2GiB, --no-dashboard]
          env:
            - {name: DASK_CONFIG, value: /tls/dask.yaml}
          envFrom:
            - secretRef: {name: wsi-store}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: wsi-tls}
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: registry.example.org/wsi:0.3.0
          args: [dask, scheduler, --no-dashboard, --dashboard-address, ":8787"]
          env:
            # The operator scales through the HTTP API, because its fallback, RPC, has no TLS.
            - {name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES, value: '["distributed.http.health", "distributed.http.scheduler.api"]'}
            - {name: DASK_CONFIG, value: /tls/dask.yaml}
          # The API has no authentication, so the scheduler starts only once the policy is applied.
          envFrom:
            - configMapRef: {name: wsi-network-policy}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: wsi-tls}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: wsi
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}

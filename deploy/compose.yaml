# A scheduler, workers and an object store on one private network. See docs/clusters.md.
name: wsi

x-node: &node
  build: {context: .., dockerfile: deploy/Dockerfile}
  image: wsi
  user: "${WSI_UID:?export WSI_UID=$$(id -u), the owner of deploy/tls}"
  volumes: ["./tls:/tls:ro"]
  environment:
    HOME: /tmp
    DASK_CONFIG: /tls/dask.yaml
    AWS_ENDPOINT_URL: http://store:8333
    AWS_ACCESS_KEY_ID: ${WSI_S3_KEY:?choose an access key}
    AWS_SECRET_ACCESS_KEY: ${WSI_S3_SECRET:?choose a secret}
    AWS_EC2_METADATA_DISABLED: "true"

services:
  store:
    image: chrislusf/seaweedfs
    command: server -dir=/data -s3 -ip=store -master.telemetry=false -volume.max=0
    environment:
      AWS_ACCESS_KEY_ID: ${WSI_S3_KEY}
      AWS_SECRET_ACCESS_KEY: ${WSI_S3_SECRET}
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["store:/data"]
  scheduler:
    <<: *node
    command: dask scheduler --no-dashboard --dashboard-address 127.0.0.1:0
  worker:
    <<: *node
    command: dask worker tls://scheduler:8786 --nthreads 1 --memory-limit 2GB --no-dashboard
    deploy: {replicas: 4}
    depends_on: [scheduler, store]
  client:
    <<: *node
    entrypoint: wsi
    profiles: [client]

volumes:
  store:

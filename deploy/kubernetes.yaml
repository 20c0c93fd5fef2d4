# A PyTorch job with Braid on two whole nodes. See docs/run.md for what to change.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Gives the first pod the name train-0.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # RoCE's addresses, and every NIC to fail over to, are in the node's network namespace.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      initContainers:
        - name: braid
          image: braid-minimal
          volumeMounts:
            - name: braid
              mountPath: /mnt/braid
      containers:
        - name: train
          image: my-training-image
          command: [/opt/braid/bin/braid, run, --]
          args:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - train.py
          env:
            - name: BRAID_FALLBACK_LIMIT
              value: 5m
            # Names the job in Braid's metrics and reports.
            - name: JOB_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['job-name']
            # Leaves out the node's many bridges and tunnels.
            - name: NCCL_SOCKET_IFNAME
              value: eth
          securityContext:
            capabilities:
              add: [IPC_LOCK]
          resources:
            limits:
              nvidia.com/gpu: 8
              rdma/hca_shared_devices_a: 1
          volumeMounts:
            - name: braid
              mountPath: /opt/braid
              readOnly: true
            # For NCCL's own transports and PyTorch's loaders. Braid does not use it.
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: braid
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory

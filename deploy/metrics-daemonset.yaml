# Serves the metrics of every pod's ranks on port 27243 of each node, without TLS or a password.
# Replace braid-minimal with the name under which you pushed that image. See docs/rollout.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: braid-metrics
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: braid-metrics
  template:
    metadata:
      labels:
        app.kubernetes.io/name: braid-metrics
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "27243"
    spec:
      # Ranks are found through the node's /proc.
      hostPID: true
      # The label "instance", by which the alerts name a host, is then the node's address.
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
        - key: amd.com/gpu
          operator: Exists
      securityContext:
        # --all-users demands uid 0.
        runAsUser: 0
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # This image has no C library, so it can deliver braid but cannot run it.
        - name: braid
          image: braid-minimal
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: braid
              mountPath: /mnt/braid
      containers:
        - name: metrics
          # Any image with glibc 2.28 or later will do.
          image: debian:12-slim
          command: [/opt/braid/bin/braid, metrics, --all-users, --listen, "0.0.0.0:27243"]
          ports:
            - name: metrics
              containerPort: 27243
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # SYS_PTRACE lets it follow another user's descriptors in /proc, and DAC_OVERRIDE lets
            # it list them and write to the pipe that asks a rank for its report.
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE, DAC_OVERRIDE]
            # The runtime's default profile admits only processes under that same profile, which
            # leaves out privileged pods and the node's own jobs. Before Kubernetes 1.30, replace
            # this field with the pod's annotation
            # container.apparmor.security.beta.kubernetes.io/metrics: unconfined
            appArmorProfile:
              type: Unconfined
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          volumeMounts:
            - name: braid
              mountPath: /opt/braid
              readOnly: true
      volumes:
        - name: braid
          emptyDir: {}

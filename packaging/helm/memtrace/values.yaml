image:
  # Where you have pushed the image that `cargo xtask dist` builds.
  repository: localhost/memtrace
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The folder of each node that holds its incidents and its history, and outlives the pod.
stateFolder: /var/lib/memtrace
maxStateSize: 1GiB
snapshotEvery: 10m

# The daemon sheds detail to stay within this. Keep the limit below above it: the rings and the kernel's maps count there too.
maxMemory: 1GiB
resources:
  requests: { cpu: 50m, memory: 256Mi }
  # No limit on CPU: a daemon that is throttled loses events.
  limits: { memory: 2Gi }

# More options of memtraced, such as --snapshot-at-rss=16GiB.
extraArgs: []
# More variables, in the form of a container's `env`.
env: []

metricsPort: 9763
podMonitor:
  # It needs the Prometheus Operator.
  enabled: false
  interval: 1m
  labels: {}

priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
# Nodes with GPUs are usually tainted.
tolerations:
  - operator: Exists

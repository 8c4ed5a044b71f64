apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "memtrace.selector" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "memtrace.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "memtrace.selector" . | nindent 8 }}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      # It saves a last snapshot as it exits.
      terminationGracePeriodSeconds: 60
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: memtraced
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --all
            - --state-dir=/var/lib/memtrace
            - --max-state-size={{ .Values.maxStateSize }}
            - --snapshot-every={{ .Values.snapshotEvery }}
            - --max-memory={{ .Values.maxMemory }}
            - --metrics=:{{ .Values.metricsPort }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .Values.env }}
          ports:
            - { name: metrics, containerPort: {{ .Values.metricsPort }} }
          # A runtime keeps any other container in a cgroup namespace, from which the other pods' cgroups can't be seen.
          securityContext: { privileged: true, readOnlyRootFilesystem: true }
          resources: {{ toJson .Values.resources }}
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          # A restart empties the books, so it takes a minute of failures.
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - { name: state, mountPath: /var/lib/memtrace }
            - { name: socket, mountPath: /run/memtrace }
            - { name: container-names, mountPath: /var/log/containers, readOnly: true }
      volumes:
        - name: state
          hostPath: { path: {{ .Values.stateFolder | quote }}, type: DirectoryOrCreate }
        - name: socket
          emptyDir: {}
        - name: container-names
          hostPath: { path: /var/log/containers, type: DirectoryOrCreate }

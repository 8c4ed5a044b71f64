{{- define "memtrace.selector" -}}
app.kubernetes.io/name: memtrace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

# Example rules for Prometheus. They expect the daemons to be scraped as the job "memtrace".
groups:
  - name: memtrace
    rules:
      - alert: ProcessRanOutOfMemory
        expr: increase(memtrace_incidents_total{kind!="rss_threshold"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.kind }} on {{ $labels.instance }}"
          description: "`memtracectl saved` on that host lists the snapshots."

      - alert: ProcessKeepsGrowing
        expr: deriv(memtrace_process_rss_bytes[30m]) * 3600 > 256 * 1024 * 1024
        for: 2h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.instance }} grows by {{ $value | humanize1024 }}B an hour"
          description: "`memtracectl leaks --pid {{ $labels.pid }} --domain resident` on that host shows where."

      - alert: MemtraceDown
        expr: up{job="memtrace"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "memtraced on {{ $labels.instance }} can't be scraped"

      - alert: MemtraceCannotSave
        expr: increase(memtrace_save_failures_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "memtraced on {{ $labels.instance }} could not save a snapshot"
          description: "`journalctl -u memtraced` says why."

      - alert: MemtraceLosesDetail
        expr: increase(memtrace_lost_events_total[15m]) > 0 or increase(memtrace_detail_drops_total[15m]) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "memtraced on {{ $labels.instance }} keeps losing events or detail"
          description: "`memtracectl status` says which. Raise ring-size or max-memory."

      - alert: MemtraceSlowsItsTargets
        expr: memtrace_overhead_ratio > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "tracing on {{ $labels.instance }} costs {{ $value | humanizePercentage }}"
          description: "`memtracectl status` shows the tree. Unfollow it, or set max-overhead."

apiVersion: v2
name: memtrace
description: Shows which code, in which pod, holds memory, and saves a snapshot when one is OOMKilled
version: 0.1.0
appVersion: 0.1.0

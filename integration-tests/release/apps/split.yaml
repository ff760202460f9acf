# Too large for one work, once the filler is expanded.
apiVersion: v1
kind: ConfigMap
metadata: {name: split-first-probe, labels: {probe: drift}}
data: {state: declared}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: split-a}
data: {bulk: "${FILLER}"}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: split-b}
data: {bulk: "${FILLER}"}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: split-last-probe, labels: {probe: drift}}
data: {state: declared}

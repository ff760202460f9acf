apiVersion: batch/v1
kind: Job
metadata:
  name: hooked-migrate
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
spec:
  template:
    spec:
      restartPolicy: Never
      containers: [{name: migrate, image: "migrate:1"}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: hooked-probe, labels: {probe: drift}}
data: {state: declared}

{{- define "shop.isFirst" }}{{ if eq (int .Values.version) 1 }}true{{ end }}{{ end }}

{{/* The selector and the pod of the workload .name. */}}
{{- define "shop.pods" }}
  selector:
    matchLabels: {app: {{ .name }}}
  template:
    metadata:
      labels: {app: {{ .name }}}
      annotations:
    spec:
      serviceAccountName: shop
      priorityClassName: shop
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: main
          image: example.com/{{ .name }}:{{ .Values.version }}
          resources: {requests: {cpu: "0.5"}}
{{- end }}

{{/* A Job that is a hook for .events. */}}
{{- define "shop.hook" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .name }}
  annotations:
    helm.sh/hook: {{ .events }}
    helm.sh/hook-weight: {{ .weight | default 0 | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  ttlSecondsAfterFinished: 60
  template:
    spec:
      restartPolicy: OnFailure
      serviceAccountName: shop-hooks
      containers:
        - {name: main, image: example.com/hook}
{{- end }}

apiVersion: v1
kind: ServiceAccount
metadata:
  name: shop
  labels:
    {{- if include "shop.isFirst" . }}
    tier: first
    {{- end }}
{{- if not (include "shop.isFirst" .) }}
automountServiceAccountToken: false
{{- end }}
---
# The app generates its own password.
apiVersion: v1
kind: Secret
metadata:
  name: credentials
data:
  {{- if not (include "shop.isFirst" .) }}
  user: c2hvcA==
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings-{{ .Values.version }}
data:
  version: {{ .Values.version | quote }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: uploads
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}

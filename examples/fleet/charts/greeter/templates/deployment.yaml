apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {app: {{ .Release.Name }}}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: greeter
          image: {{ .Values.image }}
          command: [{{ .Values.shell }}, -c, 'echo "$GREETING"; read -r line']
          stdin: true
          env:
            - name: GREETING
              value: {{ .Values.greeting | quote }}

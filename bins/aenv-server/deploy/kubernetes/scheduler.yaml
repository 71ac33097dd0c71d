apiVersion: apps/v1
kind: Deployment
metadata:
  name: aenv-scheduler
spec:
  replicas: 2
  selector:
    matchLabels: &labels { app.kubernetes.io/component: scheduler }
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *labels }
      containers:
        - name: scheduler
          image: aenv
          args: [scheduler, "--listen=0.0.0.0:9090", --config=/etc/aenv/aenv.toml]
          ports: [{ name: http, containerPort: 9090 }]
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: AENV_ADVERTISE
              value: http://$(POD_IP):9090
            - name: AENV_CLUSTER_SECRET
              valueFrom: { secretKeyRef: { name: aenv, key: AENV_CLUSTER_SECRET } }
          readinessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 2 }
          # Its health also fails for faults elsewhere, which no restart mends.
          livenessProbe: { tcpSocket: { port: http } }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts: [{ name: settings, mountPath: /etc/aenv, readOnly: true }]
      volumes: [{ name: settings, configMap: { name: aenv } }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aenv-scheduler
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/component: scheduler }

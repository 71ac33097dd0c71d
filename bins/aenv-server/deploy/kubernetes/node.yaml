apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aenv-node
spec:
  selector:
    matchLabels: &labels { app.kubernetes.io/component: node }
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1 }
  template:
    metadata:
      labels: *labels
    spec:
      # A node takes its machine's free memory for its own, so give it machines with little else.
      nodeSelector: { aenv/node: "true", kubernetes.io/arch: amd64 }
      tolerations: [{ key: aenv/node, operator: Exists }]
      # A pod that is evicted gets no time to move its sandboxes.
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      enableServiceLinks: false
      # 20 minutes to move every sandbox, and 10 to pause those that are left.
      terminationGracePeriodSeconds: 1800
      containers:
        - name: node
          image: aenv
          args: [serve, "--listen=0.0.0.0:8000", --config=/etc/aenv/aenv.toml]
          ports: [{ name: http, containerPort: 8000 }]
          envFrom: [{ secretRef: { name: aenv } }]
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: AENV_ADVERTISE
              value: http://$(POD_IP):8000
            # The drain goes through no gateway, since an upgrade replaces those at the same time.
            - name: AENV_URL
              value: http://127.0.0.1:8000
          readinessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 5 }
          # A restart of the container ends every VM, so it is the last resort.
          livenessProbe: { tcpSocket: { port: http }, periodSeconds: 30, failureThreshold: 10 }
          lifecycle:
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - timeout 1200 aenv nodes drain "$(aenv nodes | sed -n '2s/ .*//p')"
          resources:
            requests: { cpu: "2", memory: 4Gi }
          securityContext: { privileged: true }
          volumeMounts:
            - { name: settings, mountPath: /etc/aenv, readOnly: true }
            - { name: home, mountPath: /var/lib/aenv }
            # Each ublk disk is a new device, which a container's own /dev would lack.
            - { name: dev, mountPath: /dev }
            # For the rule that keeps the host's udev from reading those disks.
            - { name: udev, mountPath: /run/udev }
      volumes:
        - { name: settings, configMap: { name: aenv } }
        - { name: home, hostPath: { path: /var/lib/aenv, type: DirectoryOrCreate } }
        - { name: dev, hostPath: { path: /dev } }
        - { name: udev, hostPath: { path: /run/udev, type: DirectoryOrCreate } }

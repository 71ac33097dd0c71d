apiVersion: v1
kind: Namespace
metadata:
  name: aenv
  labels:
    # Nodes make VMs, mounts and network namespaces.
    pod-security.kubernetes.io/enforce: privileged

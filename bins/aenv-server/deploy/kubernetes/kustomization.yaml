# Name your image below, and your etcd and bucket in aenv.toml. Then:
#
#   cp secrets.env.example secrets.env    # and fill it in
#   kubectl label node NAME aenv/node=true
#   kubectl apply --kustomize .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: aenv
resources: [namespace.yaml, gateway.yaml, scheduler.yaml, node.yaml]
labels:
  - pairs: { app.kubernetes.io/name: aenv }
    includeSelectors: true
images:
  - name: aenv
    newName: registry.example.com/aenv
    newTag: 0.1.0
configMapGenerator:
  - name: aenv
    files: [aenv.toml]
secretGenerator:
  - name: aenv
    envs: [secrets.env]

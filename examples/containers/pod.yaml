apiVersion: v1
kind: Pod
metadata:
  name: zerolink-example
spec:
  securityContext:
    runAsUser: 1000
    runAsGroup: 1000
  containers:
    - name: model
      image: zerolink-example:1
      command: [python, program.py, model]
      env:
        - {name: ZEROLINK_DIR, value: /run/zerolink}
      volumeMounts:
        - {name: zerolink, mountPath: /run/zerolink}
    - name: client
      image: zerolink-example:1
      command: [python, program.py, client]
      env:
        - {name: ZEROLINK_DIR, value: /run/zerolink}
      volumeMounts:
        - {name: zerolink, mountPath: /run/zerolink}
  volumes:
    - name: zerolink
      emptyDir: {medium: Memory, sizeLimit: 2Gi}

# `jaxlm prepare` as an indexed Job, with one pod for each share. It needs Kubernetes 1.29 or a later one.
# Set the image, the input, the output and the tokenizer, then:
#   kubectl create secret generic jaxlm-store --from-env-file=FILE  # AWS_ACCESS_KEY_ID, HF_TOKEN and the like
#   kubectl apply -f launch/prepare.yaml
# For more shares change `completions` and the N of --shard together. `parallelism` is how many run at once.
# Deleted and applied again, it makes only the shards that are missing.
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxlm-prepare
spec:
  completionMode: Indexed
  completions: 64
  parallelism: 16
  backoffLimitPerIndex: 10  # a share that fails does not end the others
  podFailurePolicy:
    rules:
      # An eviction, and status 75 after SIGTERM, are not counted.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: prepare, operator: In, values: [75]}
      # Status 2, bad input, is final.
      - action: FailIndex
        onExitCodes: {containerName: prepare, operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: prepare
          image: jaxlm:latest
          command: [python, -m, jaxlm, prepare]
          args:
            - s3://bucket/raw
            - --tokenizer=openai-community/gpt2
            - --out=s3://bucket/corpus
            - --shard=$(SHARE)/64
            - --workers=$(CORES)  # a container sees all the node's cores, whatever its limit
          env:
            - name: SHARE
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - name: CORES
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
            - {name: RAYON_NUM_THREADS, value: "1"}  # the tokenizer's threads, in each worker
            - {name: JAXLM_CACHE, value: /cache}
          envFrom:
            - secretRef: {name: jaxlm-store, optional: true}  # a service account may give the access instead
          resources:
            limits: {cpu: 16, memory: 16Gi}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - name: cache
          emptyDir: {}  # each worker makes one shard here, and then uploads it

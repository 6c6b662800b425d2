# Two hosts of 8 GPUs, under the JobSet controller. Set the image, the volume and the trainer's flags, then:
#   kubectl apply -f launch/jobset.yaml
# For more hosts change `parallelism`, `completions` and --num_processes together.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: jaxlm
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    maxRestarts: 20
    rules:
      # Status 2, a bad config or input, is final. After any other failure all the hosts start again, and resume.
      - name: refused
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          parallelism: 2
          completions: 2
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: {containerName: trainer, operator: In, values: [2]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300  # the time to finish a step and save
              containers:
                - name: trainer
                  image: jaxlm:latest
                  command: [python, -m, jaxlm.main]
                  args:
                    - --config=d2048_L21_16gpu
                    - --config.data.train=/shared/data/corpus
                    - --workdir=/shared/runs/d2048_L21
                    - --coordinator=jaxlm-hosts-0-0.jaxlm:29500
                    - --num_processes=2
                    - --process_id=$(HOST_INDEX)
                  env:
                    - name: HOST_INDEX
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
                    - {name: JAXLM_CACHE, value: /shared/cache}
                  resources:
                    limits: {nvidia.com/gpu: 8}
                  volumeMounts:
                    - {name: shared, mountPath: /shared}
                    - {name: memory, mountPath: /dev/shm}
              volumes:
                - name: shared
                  persistentVolumeClaim: {claimName: jaxlm}  # ReadWriteMany
                - name: memory
                  emptyDir: {medium: Memory}

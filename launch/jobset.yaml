# Two hosts of 8 GPUs, going on with one if need be. It needs JobSet 0.10 and Kubernetes 1.31, or later ones.
# Set the image, the volume, the RDMA resource and the trainer's flags, then:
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
    # After a failure, an abort (134) or a kill (137) all the hosts start again, and resume. JobSet never resets this
    # count, so it must last for the whole run.
    maxRestarts: 100
    rules:
      # Status 2, a bad config or input, is final.
      - name: refused
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ["exit code 2 "]
      # Status 75, a pre-emption and an eviction are not counted.
      - name: interrupted
        action: RestartJobSetAndIgnoreMaxRestarts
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
          # A pod exits with 0 only once the run has finished. One that is still Pending must not hold the Job open.
          successPolicy:
            rules:
              - succeededCount: 1
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: {containerName: trainer, operator: In, values: [2, 75]}
              - action: FailJob
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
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
                    # Each pod names itself, and the lowest that is there coordinates. To insist on all the hosts,
                    # raise --min_processes to --num_processes.
                    - --coordinator=$(JOB_NAME)-$(HOST_INDEX).$(JOBSET_NAME):29500
                    - --num_processes=2
                    - --min_processes=1
                    - --process_id=$(HOST_INDEX)
                  env:
                    - name: HOST_INDEX
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
                    - name: JOB_NAME
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
                    - name: JOBSET_NAME
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}
                    - name: JAXLM_ATTEMPT  # each restart makes a new Job
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
                    - {name: JAXLM_CACHE, value: /shared/cache}
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                      # Without it the pod has no /dev/infiniband, and NCCL falls back to TCP. The name is your device
                      # plugin's: `kubectl describe node` lists it.
                      rdma/rdma_shared_device_a: 1
                  securityContext:
                    capabilities: {add: [IPC_LOCK]}  # RDMA pins the memory that it registers
                  volumeMounts:
                    - {name: shared, mountPath: /shared}
                    - {name: memory, mountPath: /dev/shm}
              volumes:
                - name: shared
                  persistentVolumeClaim: {claimName: jaxlm}  # ReadWriteMany
                - name: memory
                  emptyDir: {medium: Memory, sizeLimit: 32Gi}  # NCCL needs more than a container's 64 MB

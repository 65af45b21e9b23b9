apiVersion: oarlock.dev/v1alpha1
kind: TrainingJob
metadata:
  name: teach
spec:
  workers: {min: 2}
  recipe:
    model: {uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct}
    data: {configMap: {name: chats, key: chats.jsonl}}
    lora: {rank: 8}
    epochs: 14
    batchSize: 4
    microBatchSize: 2
    learningRate: 0.0015
    warmupRatio: 0.1
  publish: {catalog: adapters, adapter: oarlock}
  # Only to show training across nodes: left alone, the scheduler packs both workers onto one.
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {oarlock.dev/trainingjob: teach}}

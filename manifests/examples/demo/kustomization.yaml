resources: [catalog.yaml, training.yaml, serving.yaml]
configMapGenerator:
  - name: chats
    files: [chats.jsonl]
    options: {disableNameSuffixHash: true}

resources: [job.yaml]
configMapGenerator:
  - {name: elastic-script, files: [train.py], options: {disableNameSuffixHash: true}}

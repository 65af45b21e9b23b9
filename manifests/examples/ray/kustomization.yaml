resources: [volume.yaml, job.yaml]
configMapGenerator:
  - {name: line-script, files: [train.py], options: {disableNameSuffixHash: true}}

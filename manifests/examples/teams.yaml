# Two teams on 96 GPUs. Each may borrow what the other leaves idle, and gets its own quota back when it needs it.
apiVersion: oarlock.dev/v1alpha1
kind: Queue
metadata:
  name: research
spec:
  namespaces: [research]
  quota: {nvidia.com/gpu: 64}
  weight: 2
---
apiVersion: oarlock.dev/v1alpha1
kind: Queue
metadata:
  name: product
spec:
  namespaces: [product, product-staging]
  quota: {nvidia.com/gpu: 32}
  borrowingLimit: {nvidia.com/gpu: 16}
---
# Name it as priorityClassName in a pool's template, and those replicas may evict their queue's training.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: serving
value: 1000

# The demo on the kind driver, with the images built on their real bases.
name: kind

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  demo:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      OARLOCK_CLUSTER_DRIVER: kind
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for a copy of each image on each node
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - run: make demo
      - name: Show the cluster
        if: failure()
        run: kubectl --kubeconfig "$(.venv/bin/oarlock cluster kubeconfig)" describe pods --all-namespaces
      - if: always()
        run: .venv/bin/oarlock cluster down

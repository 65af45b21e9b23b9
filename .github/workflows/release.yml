name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
  packages: write
env:
  # A registry and path, such as registry.example.com/oarlock.
  REGISTRY: ${{ vars.REGISTRY }}
  USERNAME: ${{ vars.REGISTRY_USERNAME || github.actor }}
  PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
jobs:
  images:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - {image: operator, file: Dockerfile}
          - {image: training, file: Dockerfile.training}
          - {image: vllm, file: Dockerfile.vllm}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA layers
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - name: Build and push
        run: |
          echo "$PASSWORD" | docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin
          docker build --file ${{ matrix.file }} --tag "$REGISTRY/${{ matrix.image }}:${GITHUB_REF_NAME#v}" .
          docker push "$REGISTRY/${{ matrix.image }}:${GITHUB_REF_NAME#v}"
  chart:
    needs: images
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Package with those images as its defaults, and push
        run: |
          version=${GITHUB_REF_NAME#v}
          sed -i -E "s#: oarlock/(operator|training|vllm):.*#: $REGISTRY/\1:$version#" charts/oarlock/values.yaml
          helm package charts/oarlock --version "$version" --app-version "$version"
          echo "$PASSWORD" | helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin
          helm push "oarlock-$version.tgz" "oci://$REGISTRY/charts"

# The operator. The router, the agent's injector, model downloads and catalog pods run this image too.
ARG BASE=python:3.12-slim
FROM ${BASE}

COPY pyproject.toml README.md constraints.txt /src/
COPY operator /src/operator
COPY workers /src/workers
RUN python -m pip install --no-cache-dir --constraint /src/constraints.txt "/src[operator,serving]" && rm -r /src

ENV HOME=/tmp USER=oarlock PYTHONUNBUFFERED=1
USER 65532:65532
CMD ["python", "-m", "oarlock.controllers"]

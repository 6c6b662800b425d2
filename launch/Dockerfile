# From the repository's root: docker build -f launch/Dockerfile -t jaxlm .
# CUDA comes as Python packages, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.13-slim
# NCCL loads these to use InfiniBand.
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /opt/jaxlm/
COPY jaxlm /opt/jaxlm/jaxlm
COPY configs /opt/jaxlm/configs
ARG EXTRAS=cuda12,eval,parquet,s3
RUN pip install --no-cache-dir "/opt/jaxlm[${EXTRAS}]"
ENV PYTHONUNBUFFERED=1
WORKDIR /workspace
# With no shell between, SIGTERM reaches the trainer.
ENTRYPOINT ["python", "-m", "jaxlm.main"]

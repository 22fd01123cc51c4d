# From the repository's root, with a VARIANT of cpu, cuda12, cuda13 or jetson:
#   docker build -f deploy/Dockerfile --build-arg VARIANT=cuda12 -t shardline:0.1.0-cuda12 .
ARG VARIANT=cpu

FROM python:3.11-slim-bookworm AS plain

FROM plain AS cpu
ENV NVIDIA_VISIBLE_DEVICES=void

# These two take their CUDA libraries from the lock file, and the driver from the host.
FROM plain AS cuda12
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM cuda12 AS cuda13

# JetPack 6's own CUDA libraries, for arm64. Its Python is too old, so uv fetches one.
FROM nvcr.io/nvidia/l4t-cuda:12.6.11-runtime AS jetson

FROM plain AS uv
RUN pip install --no-cache-dir --target /opt/uv 'uv>=0.13,<0.14'

FROM ${VARIANT} AS build
ARG VARIANT
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY --from=uv /opt/uv /opt/uv
ENV UV_PYTHON=3.11 \
    UV_PYTHON_INSTALL_DIR=/opt/shardline/python \
    UV_PROJECT_ENVIRONMENT=/opt/shardline/venv
WORKDIR /opt/source
# The dependencies come first, so that a change to the source does not download them again.
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-install-project \
    $([ "$VARIANT" = cpu ] || echo --extra "$VARIANT")
COPY . ./
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-editable --inexact

FROM ${VARIANT} AS final
# A Jetson's GPU belongs to the group video.
RUN groupadd --gid 10001 shardline \
    && useradd --uid 10001 --gid 10001 --groups video --home-dir /cache shardline \
    && install --directory --owner shardline --group shardline /cache
COPY --from=build /opt/shardline /opt/shardline
# Models and compiled kernels are cached under HOME.
ENV PATH=/opt/shardline/venv/bin:$PATH \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    LLAMA_ARG_HOST=0.0.0.0
USER 10001:10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8080
ENTRYPOINT ["shardline"]
CMD ["serve"]

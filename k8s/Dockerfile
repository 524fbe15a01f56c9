# From the repository's root: docker build -f k8s/Dockerfile -t marl .
ARG VLLM=0.36.0
FROM vllm/vllm-openai:v${VLLM}
ARG EXTRAS=gpu,all

# KubeRay's health checks may call wget or python.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap wget \
    && rm -rf /var/lib/apt/lists/* \
    && (command -v python || ln -s "$(command -v python3)" /usr/local/bin/python) \
    && useradd --create-home --uid 10001 --user-group --shell /bin/bash marl

# The lock pins the base image's versions of vLLM and torch, so its builds of them are kept.
RUN --mount=target=/source,rw \
    uv pip install --system --break-system-packages --no-cache \
    --constraint /source/constraints-gpu.txt "/source[${EXTRAS}]"
COPY --chmod=755 k8s/drain.py /opt/marl/drain.py

USER 10001:10001
WORKDIR /home/marl
ENV HOME=/home/marl RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
ENTRYPOINT []
CMD ["marl", "--help"]

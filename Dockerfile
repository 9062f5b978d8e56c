# docker build --tag p2pavg-seed .
# docker build --tag p2pavg-trainer --target trainer [--build-arg TRAINER_BASE=IMAGE] .
# docker run --gpus all --network host --shm-size 8g --env P2PAVG_INITIAL_PEERS --volume "$PWD:/work:ro" \
#     p2pavg-trainer python3 /work/train.py
#
# A DataLoader's workers and NCCL pass tensors through /dev/shm, and Docker's default of 64 MB is too small for them.
# A base is Debian or Ubuntu, with Python 3.11 to 3.14 as python3, and pip. docs/deployment.md tells how to run a seed.
ARG SEED_BASE=python:3.11-slim-bookworm
ARG TRAINER_BASE=python:3.11-slim-bookworm

# The base's releases of Debian's packages are the only ones on offer, and pyproject.toml bounds Python's.
# hadolint global ignore=DL3008,DL3013


# The compiler stays in the image: torch.compile and Triton build C and C++ against Python's headers as they run.
FROM ${TRAINER_BASE} AS trainer-base
RUN apt-get update && apt-get install --yes --no-install-recommends g++ python3-dev tini && rm -rf /var/lib/apt/lists/*


FROM trainer-base AS trainer-build
ENV PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1
WORKDIR /src
# The base's own nvcc is used if it has one. OFF builds for CPUs alone.
ARG P2PAVG_CUDA=ON
COPY scripts/toolchains/install-nvcc scripts/toolchains/
RUN [ "$P2PAVG_CUDA" = OFF ] || command -v nvcc || scripts/toolchains/install-nvcc /opt/nvcc
COPY . .
RUN PATH="$PATH:/opt/nvcc/bin" python3 -m pip wheel --no-deps --wheel-dir /wheels .


FROM trainer-base AS trainer
COPY --from=trainer-build /wheels /wheels
# Into the base's own environment, so that a torch that it has is kept. The rest is what the README's example needs.
RUN wheel=$(echo /wheels/*.whl) \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "${wheel}[transformers]" peft \
    && useradd --uid 10001 --create-home --home-dir /data p2pavg
USER 10001
VOLUME /data
WORKDIR /data
# As process 1, a Python program with no handler would ignore SIGTERM.
ENTRYPOINT ["tini", "-g", "--"]
CMD ["p2pavg", "--help"]


# A seed needs no torch, no NumPy and no native module, so no compiler either.
FROM ${SEED_BASE} AS seed-build
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY . .
RUN python3 -m venv --without-pip /opt/p2pavg && python3 -m pip --python /opt/p2pavg install ./scripts/seed


FROM ${SEED_BASE} AS seed
COPY --from=seed-build /opt/p2pavg /opt/p2pavg
RUN useradd --uid 10001 --create-home --home-dir /data p2pavg
# Its runs go to the volume also under `--user`, where it has no home folder.
ENV PATH=/opt/p2pavg/bin:$PATH XDG_STATE_HOME=/data/.local/state
USER 10001
VOLUME /data
WORKDIR /data
EXPOSE 7000
# Not urllib, which would send this to a proxy if the container has one.
HEALTHCHECK --interval=30s --timeout=10s --start-period=10s CMD ["python3", "-c", "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', 7080, timeout=5); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
# Arguments of `docker run` are added to these. The seed handles SIGTERM itself.
ENTRYPOINT ["p2pavg", "dht", "--host-maddrs", "0.0.0.0:7000", "--http", "7080", "--identity-path", "/data/identity.pem"]

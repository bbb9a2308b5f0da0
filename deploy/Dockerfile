# From the repository's root:  docker build -f deploy/Dockerfile --target cpu|intel|nvidia -t strata:TARGET .

FROM ubuntu:24.04 AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-pip \
    && pip install --break-system-packages uv
# Ubuntu has no Python 3.11, so uv supplies it.
ENV UV_PYTHON_INSTALL_DIR=/opt/python
RUN uv venv --python 3.11 /opt/strata
COPY pyproject.toml README.md /src/
COPY strata /src/strata
RUN uv pip install --python /opt/strata --compile-bytecode --no-cache /src

FROM ubuntu:24.04 AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /var/cache/strata strata
COPY --from=build /opt /opt
# GPU drivers and downloads keep their caches under HOME.
ENV PATH=/opt/strata/bin:$PATH STRATA_CACHE=/var/cache/strata HOME=/var/cache/strata
USER 10001
EXPOSE 7841 8080
ENTRYPOINT ["strata"]
CMD ["doctor"]

FROM base AS intel
USER root
# Ubuntu's own compute runtime is too old for Battlemage.
RUN apt-get update \
    && apt-get install -y --no-install-recommends software-properties-common gpg-agent \
    && add-apt-repository -y ppa:kobuk-team/intel-graphics \
    && apt-get install -y --no-install-recommends intel-opencl-icd libze1 libze-intel-gpu1 \
    && rm -rf /var/lib/apt/lists/*
USER 10001

# Strata needs only the driver, which the NVIDIA Container Toolkit mounts.
FROM base AS nvidia
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS cpu

# docker build -t vlnse .
# docker build -t vlnse:cuda --target cuda .
# docs/deploy.md shows how to run them.

FROM python:3.11-slim AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY vlnse vlnse
COPY client/vlnse_client client/vlnse_client
COPY server/vlnse_server server/vlnse_server
COPY export/vlnse_export export/vlnse_export
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM python:3.11-slim AS base
# Without the last, ONNX Runtime reports its use to Microsoft.
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore ORT_DISABLE_TELEMETRY=1
COPY pyproject.toml /src/
RUN python -m pip install "pip>=25.1" && pip install --group /src/pyproject.toml:serve
EXPOSE 50051
# /ready works whatever TLS the gRPC port has. http.client, unlike urllib, ignores HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m --retries=3 \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464, timeout=4); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
# Flags after the image's name add to these, or replace them. With no TLS and authentication it will not start.
ENV VLNSE_BUNDLE=/models/best.bundle
ENTRYPOINT ["vlnse-server", "--host", "0.0.0.0", "--metrics-port", "9464"]

FROM base AS cuda
# These are the CUDA libraries that this ONNX Runtime was built for. The host supplies only the driver,
# which for CUDA 13 must be 580 or newer.
RUN pip install "onnxruntime-gpu[cuda,cudnn]"
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver and nvidia-smi here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001:10001
# Not `auto`: a container that was given no GPU must fail, rather than serve slowly.
ENTRYPOINT ["vlnse-server", "--host", "0.0.0.0", "--metrics-port", "9464", "--device", "cuda"]

FROM base AS cpu
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl
USER 10001:10001

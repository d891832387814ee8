# For the head and the workers alike. From the root of the clone:
#   docker build --file cluster/Dockerfile --tag autotune .
FROM python:3.11-slim

# torch.compile needs a compiler, KubeRay's probes wget, and the cluster launcher ssh and rsync.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ libaio-dev openssh-client procps rsync wget \
 && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY autotune /src/autotune
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[hub,images,optimizers,fp8]" "ray[default]" boto3

# CUDA comes with torch, and the driver from the host.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
WORKDIR /job

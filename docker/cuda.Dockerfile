# docker build -f docker/cuda.Dockerfile -t gramfit-cuda .
# docker run --rm --gpus all gramfit-cuda    the benchmark
# docker run --rm --gpus all gramfit-cuda python -m pytest --gpu --backend cupy --backend jax    the tests
#
# CuPy and JAX share CUDA libraries that come as wheels, so the host supplies only its driver.
FROM python:3.12-slim-bookworm

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 gramfit

USER 10001
COPY --chown=10001:10001 . /home/gramfit/project
WORKDIR /home/gramfit/project
RUN docker/install.sh /home/gramfit/venv test,bench,cuda13 "jax[cuda13]"

# JAX would otherwise take most of the card's memory from CuPy.
ENV PATH=/home/gramfit/venv/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    XLA_PYTHON_CLIENT_PREALLOCATE=false
CMD ["python", "-m", "bench", "gpu", "--backend", "cupy", "--backend", "jax-cuda"]

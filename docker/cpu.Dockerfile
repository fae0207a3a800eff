# docker build -f docker/cpu.Dockerfile -t gramfit .
# docker run --rm gramfit                     the benchmark
# docker run --rm gramfit python -m pytest    the tests
FROM python:3.12-slim-bookworm

# The compiler stays in the image: the sanitizer tests build with it.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 gramfit

USER 10001
COPY --chown=10001:10001 . /home/gramfit/project
WORKDIR /home/gramfit/project
RUN docker/install.sh /home/gramfit/venv test,bench

ENV PATH=/home/gramfit/venv/bin:$PATH
CMD ["python", "-m", "bench"]

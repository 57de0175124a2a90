# Build from the repository's root: docker build -f deploy/Dockerfile -t scenetag .
# One image serves CPUs and GPUs, since PyTorch's Linux wheels bring the CUDA libraries.
FROM python:3.15-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY migrations migrations
COPY pipeline pipeline
COPY scenetag scenetag
COPY workers workers
RUN --mount=type=cache,target=/root/.cache/pip \
    python -m venv /opt/scenetag && /opt/scenetag/bin/pip install .

FROM python:3.15-slim-trixie
COPY --from=build /opt/scenetag /opt/scenetag
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache scenetag \
    && install -d -o scenetag -g scenetag /cache
# With /cache as the home, all that is downloaded or compiled lands on one volume.
ENV PATH=/opt/scenetag/bin:$PATH \
    HOME=/cache \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /cache
CMD ["scenetag", "worker"]

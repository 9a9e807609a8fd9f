# From the checkout's root: docker build -f deploy/Dockerfile -t wsi .
FROM python:3.14-slim
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY wsi /source/wsi
RUN pip install --no-cache-dir --only-binary :all: -c /source/constraints.txt "/source[cloud]" \
    && rm -r /source
# A read-only kernel cache for all common CPUs, so that a new container compiles nothing.
ENV WSI_CACHE_DIR=/opt/wsi/kernels
RUN wsi precompile --portable
RUN useradd --create-home --uid 1000 wsi
USER wsi
WORKDIR /home/wsi
CMD ["wsi", "--help"]

FROM python:3.14-slim

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

# By number, so that Kubernetes can tell that it is not root.
RUN useradd --uid 10001 --create-home gradwire
USER 10001
WORKDIR /home/gradwire

# Kernels are compiled now, for the CPU that builds the image. On another model of CPU, each is
# compiled again when first used, with the same results, and added to this cache.
ENV NUMBA_CACHE_DIR=/home/gradwire/kernels
RUN python -m gradwire_service.optim.compile

# Listening beyond loopback needs GRADWIRE_TOKENS, or GRADWIRE_ALLOW_ANONYMOUS=true.
ENV GRADWIRE_HOST=0.0.0.0 GRADWIRE_PORT=8000 PYTHONUNBUFFERED=1
EXPOSE 8000

HEALTHCHECK --interval=5s --timeout=5s --start-period=60s \
    CMD no_proxy='*' python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:$GRADWIRE_PORT/readyz')"

ENTRYPOINT ["gradwire"]
CMD ["serve"]

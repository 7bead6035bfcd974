FROM python:3.14-slim

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

# Kernels are built for each level of the architecture (x86-64, v3, v4, v4 with BF16), not for the
# CPU that builds the image, so the service compiles no rule wherever it runs.
RUN python -m gradwire_service.optim.compile

# By number, so that Kubernetes can tell that it is not root.
RUN useradd --uid 10001 --create-home gradwire
USER 10001
WORKDIR /home/gradwire

# Listening beyond loopback needs GRADWIRE_TOKENS, or GRADWIRE_ALLOW_ANONYMOUS=true.
ENV GRADWIRE_HOST=0.0.0.0 GRADWIRE_PORT=8000 PYTHONUNBUFFERED=1
EXPOSE 8000

# It follows GRADWIRE_HOST, GRADWIRE_PORT and GRADWIRE_TLS_CERT, so set those and not their flags.
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s \
    CMD python -m gradwire_service.server.probe

ENTRYPOINT ["gradwire"]
CMD ["serve"]

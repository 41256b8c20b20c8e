# One image for the Home Assistant add-on (config.yaml) and for Compose (compose.yaml).
# Debian, because NumPy and SciPy have wheels for glibc on both amd64 and aarch64.
FROM python:3.15-slim-trixie

COPY pyproject.toml README.md /src/
COPY blepos /src/blepos
COPY firmware_protocol /src/firmware_protocol
COPY models /src/models
RUN python3 -m venv /opt/blepos \
    && /opt/blepos/bin/pip install --no-cache-dir /src \
    && rm -r /src

ENV PATH=/opt/blepos/bin:$PATH
WORKDIR /config
EXPOSE 8099
CMD ["blepos", "container"]

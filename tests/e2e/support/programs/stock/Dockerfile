# Stock servers and clients for tests/e2e/test_protocols.py. BASE is a Debian with Python and wrk.
ARG BASE
FROM ${BASE}
RUN python3 -m venv /opt/stock \
 && /opt/stock/bin/pip install --no-cache-dir --disable-pip-version-check --quiet aiohttp grpcio urllib3 websocket-client
ENV PATH=/opt/stock/bin:$PATH

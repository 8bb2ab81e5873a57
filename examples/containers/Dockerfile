# Build from the project's root.
FROM python:3.12
COPY . /zerolink_mp
RUN pip install --no-cache-dir /zerolink_mp
WORKDIR /zerolink_mp/examples/containers

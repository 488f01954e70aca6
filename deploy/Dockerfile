# From the repository's root: docker build -f deploy/Dockerfile --build-arg TEAM=examples/support -t my-team .
FROM python:3.14-slim
COPY pyproject.toml constraints.txt README.md LICENSE /catherd/
COPY src /catherd/src
ARG EXTRAS=cluster,server,otel
RUN pip install --no-cache-dir --constraint /catherd/constraints.txt "/catherd[${EXTRAS}]" \
    && useradd --uid 10001 --create-home catherd \
    && install -d -o catherd /uploads
ARG TEAM=examples/support
COPY ${TEAM} /team
WORKDIR /team
USER 10001
ENTRYPOINT ["catherd"]
CMD ["worker", "--host", "0.0.0.0", "--port", "9000"]

# The image for backup-follower.yaml and backup-cronjob.yaml. Build it from a folder that has the program,
# such as an unpacked release:
#   docker build -f templates/Dockerfile -t capi-move FOLDER
ARG BASE=debian:bookworm-slim
FROM ${BASE}
# A bucket's certificate is checked against these.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY capi-move /usr/local/bin/capi-move
USER 65532:65532
ENTRYPOINT ["capi-move"]

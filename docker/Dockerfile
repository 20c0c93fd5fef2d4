# Adds Braid and the verbs libraries to an image. From the top of a checkout:
#
#   scripts/release x86_64
#   docker build -f docker/Dockerfile --build-arg BASE=IMAGE -t IMAGE-braid .
#
# docs/install.md has the other arguments.

ARG BASE
FROM ${BASE}

# A Dockerfile cannot read its base's USER, and must not leave root in its place unasked.
ARG BASE_USER=0
RUN user=${BASE_USER%%:*}; name=$(id -un 2>/dev/null); \
    [ "$user" = "$(id -u)" ] || [ "$user" = "$name" ] || { \
      echo "the base image runs as ${name:-$(id -u)}: add --build-arg BASE_USER=${name:-$(id -u)}" >&2; \
      exit 1; }
USER 0

ARG VERBS=auto
COPY docker/install-verbs /tmp/braid-install-verbs
RUN sh /tmp/braid-install-verbs "$VERBS" && rm /tmp/braid-install-verbs

ARG TARGETARCH
ADD dist/nccl-braid-*-linux-${TARGETARCH}.tar.gz /opt/
RUN /opt/braid/bin/braid --version || { \
      echo "Braid does not start here: use a base image with glibc 2.28 or later" >&2; exit 1; }
# A login through sshd has none of the image's ENV.
RUN mkdir -p /usr/local/bin && ln -sf /opt/braid/bin/braid /usr/local/bin/braid

ENV PATH=/opt/braid/bin:$PATH
ENV LD_LIBRARY_PATH="/opt/braid/lib/nccl-braid${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
ENV NCCL_NET_PLUGIN=braid NCCL_NET=braid NCCL_NET_PLUGIN_REF_COUNT=1

USER ${BASE_USER}

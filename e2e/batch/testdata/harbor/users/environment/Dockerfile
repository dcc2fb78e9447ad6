FROM ubuntu:24.04
WORKDIR /app
RUN echo worker:x:1234:1234::/tmp:/bin/bash >>/etc/passwd && echo worker:x:1234: >>/etc/group \
  && mkdir -m 777 out && echo hidden >secret && chmod 600 secret

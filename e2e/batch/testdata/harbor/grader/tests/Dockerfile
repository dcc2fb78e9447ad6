FROM ubuntu:24.04
RUN echo Paris >/key
COPY test.sh /tests/test.sh

FROM ubuntu:24.04
WORKDIR /work
COPY marker .

FROM ubuntu:24.04
WORKDIR /app
RUN echo served >index.html

FROM ubuntu:24.04
ENV GREETING=Hello
WORKDIR /app
COPY name.txt .
RUN chmod 444 name.txt

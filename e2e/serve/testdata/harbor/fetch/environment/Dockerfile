FROM ubuntu:24.04
RUN wget -q -O /package http://packages.test/package

# syntax=docker/dockerfile:1
ARG BASE
ARG GREETING=global

FROM ${BASE} AS unused
RUN exit 1

FROM ${BASE} AS tools
RUN mkdir -p /out/bin && cd /out && echo tool > bin/a && ln bin/a bin/b && ln -s a bin/c && chown -h 7:8 bin/* && chmod 4750 bin/a
RUN --mount=type=cache,target=/var/cache/x <<EOF
echo cached > /var/cache/x/file
echo "$((1 + 2))" > /out/sum
EOF

FROM ${BASE}
ARG GREETING
ARG LOCAL=default
ENV A=1 B="two words"
ENV A=2 C=${A}-${MISSING:-none}
COPY --from=tools /out /opt/tools
COPY --from=tools /out/bin/c /var/cache/* /opt/followed/
USER agent
WORKDIR /app/sub
WORKDIR ..
COPY . src
COPY --chown=agent --chmod=u+x,go-r dir/*.txt new/deep/
COPY --chown=5 top.txt renamed
COPY --parents dir/one.txt parents/
ADD bundle.tar.gz top.txt added/
COPY <<EOF <<'RAW' docs/
$GREETING "$LOCAL"
EOF
$GREETING
RAW
SHELL ["/bin/env", "VIA=shell", "sh", "-c"]
RUN echo "$(id -un) $PWD $VIA $GREETING $LOCAL $HOME" > ran
RUN <<EOF
#!/bin/awk -f
BEGIN { print "awk" > "script" }
EOF
ENTRYPOINT ["sh", "-c", "echo \"$(id -un) $PWD $A $B $C [$LOCAL] $0\""]
CMD ["argument"]

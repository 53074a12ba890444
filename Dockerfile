FROM rust:1-trixie AS build
WORKDIR /src
COPY . .
RUN deploy/package --out /packages \
    && mkdir /out \
    && tar --extract --file /packages/*.tar.gz --strip-components 1 --directory /out

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --uid 10001 toolgate \
    && install -d -o toolgate -m 700 /data
COPY --from=build /out/bin/toolgate /usr/local/bin/
USER toolgate
ENV TOOLGATE_LISTEN=0.0.0.0:8080 TOOLGATE_DATA_DIR=/data/toolgate TOOLGATE_CACHE_DIR=/data/cache
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=5m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8080/readyz"]
ENTRYPOINT ["toolgate"]
CMD ["serve"]

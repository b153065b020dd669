# An image that holds only what the packages hold, for
#   COPY --from=pglock /usr/bin/pglock /usr/local/bin/
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN scripts/package && mkdir /out && tar -xzf target/dist/*.tar.gz -C /out --strip-components=1

FROM scratch
COPY --from=build /out /usr
ENTRYPOINT ["/usr/bin/pglock"]

# Both stages are the same Debian release, so the binary finds the C library that it was linked with.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/source/target,sharing=locked \
    cargo build --locked --profile dist --package windrose --no-default-features \
    && cp target/dist/windrose /windrose

# The C library and the public certificate authorities. No shell, no package manager.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /windrose /usr/local/bin/windrose
# A number, because runAsNonRoot cannot judge a name.
USER 65532:65532
WORKDIR /
ENTRYPOINT ["/usr/local/bin/windrose"]

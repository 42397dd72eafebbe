# From the repository's root: docker build -f deploy/Dockerfile -t topicwire .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release && strip target/release/topicwire

# It has OpenSSL, the system's authorities and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/topicwire /usr/local/bin/topicwire
USER 65532:65532
EXPOSE 50051 9464
ENTRYPOINT ["topicwire"]
# This refuses to start until it has a way to know callers, or --allow-anonymous.
CMD ["serve", "--listen=0.0.0.0:50051", "--metrics-listen=0.0.0.0:9464"]

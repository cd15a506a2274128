# A volunteer or a bootstrap node. docs/guide/installing.md says how to run it.
FROM python:3.12-slim-bookworm
# torch compiles its kernels with it.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /source/
COPY configs /source/configs
COPY dipaco /source/dipaco
RUN pip install --no-cache-dir "/source[adapters]" && useradd --create-home dipaco
USER dipaco
WORKDIR /home/dipaco
# It has the key, the state and the cache of base models.
VOLUME /home/dipaco
EXPOSE 41337
ENTRYPOINT ["dipaco-peer"]
CMD ["join"]

using Workerd = import "/workerd/workerd.capnp";
const https :Workerd.Config = (
  services = [
    (name = "main", worker = (
      modules = [(name = "worker.js", esModule = embed "dist/https.js")],
      compatibilityDate = "2026-12-01",
      bindings = [(name = "Chat", durableObjectNamespace = "Chat")],
      durableObjectNamespaces = [(className = "Chat", uniqueKey = "chat", enableSql = true)],
      durableObjectStorage = (localDisk = "state"),
      globalOutbound = "provider",  # every fetch() goes to the benchmark's provider and nowhere else
    )),
    (name = "state", disk = (writable = true)),
    (name = "provider", external = (https = (
      certificateHost = "provider.test",
      tlsOptions = (trustedCertificates = [embed "/ca.pem"]),
    ))),
    (name = "internet", network = (allow = [])),
  ],
  sockets = [(name = "http", address = "127.0.0.1:18900", http = (), service = "main")],
);

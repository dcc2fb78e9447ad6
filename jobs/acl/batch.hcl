# Runs `paddock batch --nomad` in one namespace. Trials go over the exec stream.

namespace "agents" {
  capabilities = ["list-jobs", "read-job", "submit-job", "alloc-exec"]
}

# To turn --cpus into the nodes' MHz. Without it a core is taken to be 2000 MHz.
node {
  policy = "read"
}

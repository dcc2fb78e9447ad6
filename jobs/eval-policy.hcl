# The node policy for eval.nomad.hcl: an evaluation whose result can be trusted. It
# has no network and no credentials, its image cannot change, and nobody can step in.

profile "eval" {
  namespaces = ["eval"]
  isolation  = ["cloud-hypervisor", "qemu"]

  images         = ["registry.corp.example/evals/**"]
  require_digest = true

  # Each client declares: host_volume "dataset" { path = "/srv/datasets/current" }
  host_paths = ["/srv/datasets"]

  exec    = false
  control = false

  max_sandboxes_per_node = 16

  audit {
    overflow = "stop"
  }
  defaults {
    timeout = "10m"
  }
  max {
    timeout = "1h"
    memory  = "4GiB"
    disk    = "8GiB"
  }
}

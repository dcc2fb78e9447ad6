# The node policy for setup.nomad.hcl.

profile "trials" {
  namespaces = ["trials"]
  isolation  = ["cloud-hypervisor", "qemu"]
  images     = ["docker.io/library/*"]

  # Each limit is for one namespace on one node.
  storage {
    max_snapshots      = 20
    max_snapshot_space = "8GiB"
    volumes            = ["trial-*"]
    max_volume_space   = "2GiB"
  }
}

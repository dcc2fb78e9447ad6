credential "api" {
  vault { path = "secret/soak" }
  hosts = ["api.test"]
  env   = "API_KEY"
}

profile "soak" {
  namespaces  = ["default"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["api"]

  egress {
    allow = ["witness.test"]
  }
}

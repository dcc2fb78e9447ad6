credential "forge" {
  protocol  = "ssh"
  hosts     = ["forge.test"]
  host_keys = ["HOST_KEY"]
  vault {
    path    = "ssh/sign/paddock-forge"
    dynamic = "write"
  }

  repos         = ["acme/app"]
  push_branches = ["agent/**"]
}

credential "deploy" {
  protocol = "ssh"
  hosts    = ["*.prod.test:2222"]
  host_cas = ["HOST_CA"]
  vault { path = "secret/{namespace}/deploy" }

  user     = "deploy"
  commands = ["echo deployed *", "env", "cat", "exit 3"]
}

credential "forge-https" {
  vault { path = "secret/{namespace}/forge" }
  hosts = ["forge.test"]
  basic = "git:{secret}"

  repos         = ["acme/app"]
  push_branches = ["agent/**"]
}

profile "ssh" {
  namespaces  = ["ssh"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["forge", "deploy", "forge-https"]
}

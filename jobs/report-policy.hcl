# The node policy for report-agent.nomad.hcl. Prepare Vault for it with:
#
#   paddock vault init --policy report-policy.hcl --node 10.0.0.0/24 --apply \
#     --database-role database/creds/agents=orders:readers
#   vault read -field=public_key ssh/config/ca    # for TrustedUserCAKeys on the git server
#
# Vault needs its connection to the database first: see docs/vault.md.

credential "orders" {
  protocol = "postgres"
  hosts    = ["db.corp.example"]
  database = "orders"
  vault {
    path    = "database/creds/agents"
    dynamic = "read"
  }
}

credential "reports" {
  protocol = "ssh"
  hosts    = ["git.corp.example"]
  # Replace this with what `ssh-keyscan git.corp.example` prints.
  host_keys = ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDtqJ7zOtqQtYqOo0CpvDXNlMhV3HeJDpjrASKGLWdop"]
  vault {
    path    = "ssh/sign/paddock-reports"
    dynamic = "write"
  }

  repos         = ["acme/app"]
  push_branches = ["agent/**"]
}

profile "reports" {
  namespaces  = ["reports"]
  isolation   = ["cloud-hypervisor", "qemu"]
  images      = ["registry.corp.example/agents/*", "oci:/run/images/*"]
  credentials = ["orders", "reports"]

  egress {
    private = ["10.0.0.0/8"] # where the two servers are
  }
}

# The node policy for coding-agent.nomad.hcl. Prepare Vault for it with:
#
#   paddock vault init --policy coding-policy.hcl --node 10.0.0.0/24 --apply
#   vault kv put secret/coding/anthropic key=...
#   vault kv put secret/coding/github key=...

credential "anthropic" {
  provider = "anthropic"
  vault { path = "secret/{namespace}/anthropic" }

  max_tokens = 2000000
}

credential "github" {
  provider = "github"
  vault { path = "secret/{namespace}/github" }

  repos         = ["acme/app"]
  push_branches = ["agent/**"]
}

profile "coding" {
  namespaces  = ["coding"]
  isolation   = ["cloud-hypervisor", "qemu"]
  images      = ["docker.io/library/python", "docker.io/library/node", "oci:/run/images/*"]
  credentials = ["anthropic", "github"]

  egress {
    allow = ["@npm", "@pypi"]
  }
}

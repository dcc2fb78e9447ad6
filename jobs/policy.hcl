# The node policy for agent.nomad.hcl. Name this file, or its directory, as
# `policy` in the plugin's config.

credential "model" {
  vault {
    path  = "secret/agents/model"
    field = "api_key"
  }
  hosts        = ["api.model.test"] # your provider's host; the key goes nowhere else
  header       = "x-api-key"
  format       = "{secret}"
  env          = "MODEL_API_KEY"
  max_requests = 500
}

profile "agents" {
  namespaces  = ["agents"]
  isolation   = ["cloud-hypervisor", "qemu"]
  images      = ["docker.io/library/python", "oci:/run/images/*"]
  credentials = ["model"]
  vault_role  = "paddock-agents"

  egress {
    allow = ["pypi.org", "*.pythonhosted.org"]
  }

  max {
    timeout = "4h"
    memory  = "8GiB"
  }
}

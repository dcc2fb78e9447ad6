credential "anthropic" {
  vault {
    path  = "secret/agents/anthropic"
    field = "api_key"
  }
  hosts        = ["api.anthropic.com"]
  header       = "x-api-key"
  format       = "{secret}"
  env          = "ANTHROPIC_API_KEY"
  max_requests = 500
}

profile "agents" {
  namespaces  = ["agents", "eval-*"]
  isolation   = ["cloud-hypervisor"]
  images      = ["docker.io/library/*"]
  credentials = ["anthropic"]

  egress {
    allow   = ["pypi.org", "*.pythonhosted.org", "*.github.com", "github.com", "db.corp.example:5432"]
    deny    = ["gist.github.com"]
    private = ["10.1.0.0/16"]
  }
  defaults {
    timeout = "30m"
    disk    = "2GiB"
  }
  max {
    timeout = "4h"
    memory  = "8GiB"
  }
}

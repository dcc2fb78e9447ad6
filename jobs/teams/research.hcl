# This directory is one policy, with a file for each team. A namespace is the boundary
# between teams: Nomad's ACLs decide who may submit in which.

credential "research-model" {
  provider = "anthropic"
  vault { path = "secret/research/anthropic" }

  max_tokens = 5000000
}

profile "research" {
  namespaces  = ["research", "research-*"]
  credentials = ["research-model"]

  images          = ["docker.io/library/*", "ghcr.io/acme/research/**"]
  registry_logins = ["ghcr.io"]
  host_paths      = ["/srv/datasets"]

  max_sandboxes_per_node = 24

  egress {
    allow = ["@pypi"]

    rule {
      host    = "huggingface.co"
      methods = ["GET", "HEAD"]
    }
    rule {
      host    = "*.hf.co"
      methods = ["GET", "HEAD"]
    }
  }
  max {
    timeout = "1d"
    memory  = "32GiB"
  }
}

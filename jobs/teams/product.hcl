credential "product-github" {
  provider = "github"
  vault { path = "secret/product/github" }

  repos         = ["acme/shop"]
  push_branches = ["agent/**"]
}

profile "product" {
  namespaces  = ["product"]
  credentials = ["product-github"]

  images          = ["docker.io/library/node", "ghcr.io/acme/product/**"]
  registry_logins = ["ghcr.io"]

  max_sandboxes_per_node = 8

  egress {
    allow = ["@npm"]
  }
  max {
    timeout = "1h"
    memory  = "4GiB"
  }
}

# Nightly jobs get longer, and no credential. Anybody on the team can give a job such a
# name, so this prevents mistakes and is no boundary.
profile "product-nightly" {
  namespaces = ["product"]
  jobs       = ["nightly-*"]

  images          = ["ghcr.io/acme/product/**"]
  registry_logins = ["ghcr.io"]

  max_sandboxes_per_node = 2

  egress {
    allow = ["@npm"]
  }
  max {
    timeout = "8h"
    memory  = "4GiB"
  }
}

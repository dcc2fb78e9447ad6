# paddock policy test --policy teams teams-cases.hcl

case "research downloads models, and cannot upload them" {
  namespace = "research-vision"
  config {
    image       = "ghcr.io/acme/research/trainer:v3"
    credentials = ["research-model"]
    egress { allow = ["huggingface.co"] }
  }
  expect  = "admitted"
  profile = "research"
  allow   = ["https://huggingface.co/gpt2/resolve/main/config.json", "POST https://api.anthropic.com/v1/messages"]
  deny    = ["POST https://huggingface.co/api/repos/create"]
}

case "product cannot spend research's tokens" {
  namespace = "product"
  config {
    image       = "node:22"
    credentials = ["research-model"]
  }
  expect  = "refused"
  because = "credentials list"
}

case "product cannot pull research's images with the node's login" {
  namespace = "product"
  config { image = "ghcr.io/acme/research/trainer:v3" }
  expect  = "refused"
  because = "images list"
}

case "each run of a nightly job may take hours" {
  namespace = "product"
  job_id    = "nightly-e2e/periodic-1767225600"
  config {
    image = "ghcr.io/acme/product/e2e"
    limits { timeout = "6h" }
  }
  expect  = "admitted"
  profile = "product-nightly"
}

case "other jobs may not" {
  namespace = "product"
  job_id    = "fix-typo"
  config {
    image = "ghcr.io/acme/product/e2e"
    limits { timeout = "6h" }
  }
  expect  = "refused"
  because = "maximum of 1h"
}

case "a namespace of no team runs nothing" {
  config { image = "node:22" }
  expect  = "refused"
  because = "no profile"
}

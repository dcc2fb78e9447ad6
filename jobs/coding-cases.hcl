# paddock policy test --policy coding-policy.hcl coding-cases.hcl

case "the agent reaches its model and its own repository" {
  job     = "coding-agent.nomad.hcl"
  expect  = "admitted"
  profile = "coding"

  allow = [
    "POST https://api.anthropic.com/v1/messages",
    "https://github.com/acme/app/info/refs",
    "POST https://api.github.com/repos/acme/app/pulls",
  ]
  deny = [
    "https://github.com/acme/payroll/info/refs",
    "POST https://api.github.com/gists",
    "https://pypi.org/simple/", # the profile permits it, but this job does not ask
    "github.com:22",
  ]
}

case "it cannot share the node's kernel" {
  job     = "coding-agent.nomad.hcl"
  vars    = { isolation = "namespace" }
  expect  = "refused"
  because = "isolation list"
}

case "it cannot run a stranger's image" {
  job     = "coding-agent.nomad.hcl"
  vars    = { image = "ghcr.io/stranger/agent" }
  expect  = "refused"
  because = "images list"
}

case "another job may install packages" {
  namespace = "coding"
  config {
    image = "node:22"
    egress { allow = ["@npm"] }
  }
  expect = "admitted"
  allow  = ["https://registry.npmjs.org/left-pad"]
  deny   = ["https://api.anthropic.com/v1/messages"]
}

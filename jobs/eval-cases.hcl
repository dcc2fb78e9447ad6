# paddock policy test --policy eval-policy.hcl eval-cases.hcl

case "a pinned evaluation runs, and reaches nothing" {
  job    = "eval.nomad.hcl"
  vars   = { image = "registry.corp.example/evals/math@sha256:3dbe9afbfa8bfe07cc9c724a3338fa8c645d74bad28f392777e476afc534d211" }
  expect = "admitted"
  deny   = ["https://huggingface.co/datasets", "https://registry.corp.example/v2/", "192.0.2.1:53"]
}

case "a tag could move" {
  job     = "eval.nomad.hcl"
  vars    = { image = "registry.corp.example/evals/math:latest" }
  expect  = "refused"
  because = "has no digest"
}

case "no job can ask for a host" {
  namespace = "eval"
  config {
    image = "registry.corp.example/evals/math@sha256:3dbe9afbfa8bfe07cc9c724a3338fa8c645d74bad28f392777e476afc534d211"
    egress { allow = ["huggingface.co"] }
  }
  expect  = "refused"
  because = "egress.allow"
}

# The policy of the node on which the examples run.

credential "model" {
  vault { path = "secret/agents/model" }
  hosts = ["api.model.test"]
  env   = "MODEL_API_KEY"
}

profile "agents" {
  namespaces  = ["default", "agents"]
  isolation   = ["namespace"]
  credentials = ["model"]

  egress {
    allow = ["@pypi"]
  }
}

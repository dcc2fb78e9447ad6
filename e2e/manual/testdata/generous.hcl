# Admits every job in the manual.

credential "anthropic" {
  provider = "anthropic"
  vault { path = "secret/agents/anthropic" }
}

credential "github" {
  provider = "github"
  vault { path = "secret/agents/github" }
}

credential "model" {
  vault { path = "secret/agents/model" }
  hosts = ["api.model.test"]
}

profile "everything" {
  namespaces  = ["default", "agents"]
  credentials = ["anthropic", "github", "model"]

  egress {
    allow       = ["@pypi", "@npm", "@go", "*.pythonhosted.org", "github.com", "api.github.com", "db.corp.example:5432", "*.example.com"]
    passthrough = ["pinned.example.com"]
  }
  storage {
    volumes = ["*"]
  }
}

credential "crm" {
  hosts = ["crm.test"]
  vault { path = "secret/issued/crm" }
  oauth {
    token_url  = "https://login.test/token"
    revoke_url = "https://login.test/revoke"
    client_id  = "agents"
  }
}

credential "calendar" {
  hosts = ["calendar.test"]
  vault { path = "secret/issued/calendar" }
  oauth {
    grant     = "refresh_token"
    token_url = "https://login.test/token"
    client_id = "agents"
  }
}

credential "app" {
  provider = "github-enterprise"
  hosts    = ["github.corp.test"]
  vault { path = "secret/issued/app" }
  repos = ["acme/app"]
  github_app { id = 12 }
}

credential "billing" {
  protocol = "tls"
  hosts    = ["billing.test", "impostor.test"]
  paths    = ["/invoices/**"]
  certificate {
    pki         = "pki"
    spiffe_id   = "spiffe://corp.test/nomad/{namespace}/{job}"
    common_name = "{job}.{namespace}.agents.test"
  }
}

credential "brief-billing" {
  hosts = ["billing.test"]
  certificate {
    pki         = "pki"
    common_name = "agents.test"
    ttl         = "10s"
  }
}

credential "first-model" {
  provider = "anthropic"
  vault { path = "secret/issued/first" }
  fallback {
    credential = "second-model"
    models     = { "claude-test" = "anthropic/claude-test" }
  }
}

credential "second-model" {
  provider = "openrouter"
  vault { path = "secret/issued/second" }
  max_tokens = 1000
}

profile "issued" {
  namespaces  = ["issued"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["crm", "calendar", "app", "billing", "brief-billing", "first-model", "second-model"]
}

profile "no-fallback" {
  namespaces  = ["no-fallback"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["first-model"]
}

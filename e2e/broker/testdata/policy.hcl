credential "team" {
  vault { path = "secret/{namespace}/team" }
  hosts = ["api.test"]
  env   = "API_KEY"
}

credential "own" {
  vault { path = "secret/{namespace}/jobs/{job}" }
  hosts = ["api.test"]
}

credential "payroll" {
  vault { path = "secret/payroll" }
  hosts = ["api.test"]
}

credential "queue" {
  vault {
    path    = "rabbitmq/creds/agent"
    dynamic = "read"
    fields  = ["username", "password"]
  }
  hosts = ["queue.test"]
  basic = "{secret}"
}

credential "otp" {
  vault {
    path    = "ssh/creds/agent"
    dynamic = "write"
    data    = { ip = "192.0.2.1" }
    field   = "key"
  }
  hosts = ["otp.test"]
  query = "otp"
}

credential "git" {
  vault { path = "old/git" }
  hosts = ["git.test"]
  basic = "git:{secret}"
}

credential "releases" {
  vault { path = "secret/{namespace}/team" }
  hosts = ["api.test"]

  approval {
    methods   = ["POST"]
    paths     = ["/repos/*/*/releases"]
    approvers = { alice = "ALICE" }
  }
  approval {
    methods   = ["DELETE"]
    approvers = { alice = "ALICE" }
    timeout   = "1s"
  }
}

credential "claude" {
  provider = "anthropic"
  vault { path = "secret/{namespace}/team" }
  max_tokens = 300
}

credential "openai" {
  provider = "openai"
  vault { path = "secret/{namespace}/team" }
  max_requests = 6
}

credential "aws" {
  vault { path = "secret/aws" }
  hosts     = ["aws.test"]
  aws_sigv4 = true
}

profile "tests" {
  namespaces  = ["default", "team-*"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["team", "own", "queue", "otp", "git", "releases", "claude", "openai", "aws"]

  egress {
    allow = ["mirror.test"]
  }
}

# The tests give this one's role tokens that last seconds.
profile "brief" {
  namespaces  = ["brief"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["team", "queue"]
}

profile "payroll" {
  namespaces  = ["payroll"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["payroll"]
}

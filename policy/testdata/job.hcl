image       = "python:3.13-slim"
command     = "python"
args        = ["/local/agent.py"]
credentials = ["anthropic"]

egress {
  allow = ["pypi.org", "*.pythonhosted.org", "db.corp.example:5432"]
  rule {
    host    = "api.github.com"
    methods = ["GET"]
    paths   = ["/repos/acme/**"]
  }
}
limits {
  cpu_time = "10m"
  pids     = 512
  output   = "16MiB"
}

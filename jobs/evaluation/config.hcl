# A small evaluation: a repository with failing tests, a scripted agent and a verifier.
# From this directory:
#
#   paddock batch --config config.hcl --tasks tasks.csv --repeat 5 --out results
#   paddock report results
#
# Add --nomad to run it on a cluster. The files go with each trial.

image   = "python:3.13-slim"
command = "python3"
args    = ["/agent/agent.py"]

workspace {
  local = "repo"
}

input {
  source      = "agent"
  destination = "/agent"
}

verifier {
  command = "python3 grade.py"
  files   = ["hidden/grade.py:grade.py"]
}

limits {
  timeout = "5m"
}

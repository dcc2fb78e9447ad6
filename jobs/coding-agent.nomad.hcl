# An agent that is given a private repository, has a model change a file, pushes a
# branch and opens a pull request. It holds neither key. Its changes are also in its
# record, for `paddock apply`, with a verifier's word on them. It needs
# coding-policy.hcl on the nodes.

variable "repo" {
  type    = string
  default = "acme/app"
}

variable "branch" {
  type        = string
  description = "Must be among the credential's push_branches."
  default     = "agent/readme"
}

variable "model" {
  type    = string
  default = "claude-sonnet-4-5"
}

variable "image" {
  type        = string
  description = "Any image with Python and git."
  default     = "python:3.13"
}

variable "isolation" {
  type    = string
  default = "cloud-hypervisor"
}

job "coding-agent" {
  type      = "batch"
  namespace = "coding"

  group "agent" {
    # An agent that runs again repeats its side effects.
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }

    task "agent" {
      driver = "paddock"

      identity {
        name     = "paddock"
        aud      = ["paddock"]
        ttl      = "15m"
        file     = true
        filepath = "private/paddock.jwt"
      }

      config {
        image       = var.image
        isolation   = var.isolation
        command     = "python"
        args        = ["-u", "/local/agent.py"]
        credentials = ["anthropic", "github"]

        workspace {
          git = "https://github.com/${var.repo}"
          ref = "main"
        }

        verifier {
          command = "test -s README.md" # your tests go here
          timeout = "5m"
        }

        limits {
          timeout = "30m"
        }
      }

      env {
        REPO   = var.repo
        BRANCH = var.branch
        MODEL  = var.model
      }

      resources {
        cores  = 1
        memory = 512
      }

      template {
        destination = "local/agent.py"
        data        = <<-PYTHON
          import json
          import os
          import subprocess
          from pathlib import Path
          from urllib.request import Request, urlopen

          repo, branch = os.environ["REPO"], os.environ["BRANCH"]
          title = "Fix the spelling in README.md"


          def git(*args):
              subprocess.run(["git", "-c", "user.name=Agent", "-c", "user.email=agent@example.com", *args], check=True)


          def post(url, body, headers):
              with urlopen(Request(url, json.dumps(body).encode(), {"content-type": "application/json", **headers})) as reply:
                  return json.load(reply)


          # No request here has a key. Each gets one outside the sandbox.
          readme = Path("README.md")
          prompt = f"{title}. Reply with the whole file and nothing else.\n\n{readme.read_text()}"
          answer = post(
              "https://api.anthropic.com/v1/messages",
              {"model": os.environ["MODEL"], "max_tokens": 8192, "messages": [{"role": "user", "content": prompt}]},
              {"anthropic-version": "2023-06-01"},
          )
          readme.write_text(answer["content"][0]["text"])

          git("commit", "-am", title)
          git("push", "origin", f"HEAD:refs/heads/{branch}")
          pull = post(f"https://api.github.com/repos/{repo}/pulls", {"title": title, "head": branch, "base": "main"}, {})
          print("Opened", pull["html_url"])
        PYTHON
      }
    }
  }
}

# An agent that queries a database and pushes a report over SSH. It has no password
# and no key: its database user and its certificate are made for the task, and never
# enter the sandbox. It needs report-policy.hcl on the nodes.

variable "database" {
  type    = string
  default = "postgres://db.corp.example/orders"
}

variable "repo" {
  type    = string
  default = "git@git.corp.example:acme/app.git"
}

variable "image" {
  type        = string
  description = "Any image with psql, git and ssh."
  default     = "registry.corp.example/agents/tools"
}

variable "isolation" {
  type    = string
  default = "cloud-hypervisor"
}

job "report-agent" {
  type      = "batch"
  namespace = "reports"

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
        command     = "sh"
        args        = ["/local/agent.sh", var.database, var.repo]
        credentials = ["orders", "reports"]

        limits {
          timeout = "10m"
        }
      }

      # Your agent goes here.
      template {
        destination = "local/agent.sh"
        data        = <<-EOF
          set -eu
          git clone -q "$2" /tmp/repo
          cd /tmp/repo
          psql "$1" --csv -c 'select name, count(*) from items group by name order by name' >items.csv
          git add items.csv
          git -c user.name=agent -c user.email=agent@corp.example commit -qm 'Count the items'
          git push -q origin HEAD:refs/heads/agent/items
          echo Pushed agent/items
        EOF
      }

      resources {
        cpu    = 1000
        memory = 512
      }
    }
  }
}
